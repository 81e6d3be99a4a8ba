"""Draws the README's chart from the benchmark's results."""

HEADLINES = {
    "prefork -c 8": "No-op tasks, prefork -c 8",
    "threads -c 8": "No-op tasks, threads -c 8",
    "delay()": "delay()",
    "group of 10,000": "Sending a group of 10,000",
}


def draw(results, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    rows = [row for name in reversed(HEADLINES) for row in results if row["name"] == name]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(figsize=(7.5, 2.9), layout="constrained")
    ours = axes.barh([n + 0.2 for n in range(len(rows))], [row["ours"] for row in rows], 0.38, color="#2b7a3d")
    plain = axes.barh([n - 0.2 for n in range(len(rows))], [row["peer"] for row in rows], 0.38, color="#a9b0b8")
    axes.bar_label(ours, [f"{row['ours']:,.0f}  ({row['ours'] / row['peer']:.1f}x)" for row in rows], padding=4)
    axes.bar_label(plain, [f"{row['peer']:,.0f}" for row in rows], padding=4)
    axes.set_yticks(range(len(rows)), [HEADLINES[row["name"]] for row in rows])
    axes.set_xlabel("tasks a second, 100 tenants")
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend([ours, plain], ["celery-tenancy", "plain Celery"], loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
