"""Draws the README's chart from the benchmark's results."""

from statistics import median

from .measuring import CELERY, THIS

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

    rows = {HEADLINES[name]: results[name, "tasks/s"] for name in reversed(HEADLINES)}
    mine, theirs = ([median(row[side]) for row in rows.values()] for side in (THIS, CELERY))
    ratios = [median(a / b for a, b in zip(row[THIS], row[CELERY], strict=True)) for row in rows.values()]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(figsize=(7.5, 2.9), layout="constrained")
    ours = axes.barh([n + 0.2 for n in range(len(rows))], mine, 0.38, color="#2b7a3d")
    plain = axes.barh([n - 0.2 for n in range(len(rows))], theirs, 0.38, color="#a9b0b8")
    axes.bar_label(ours, [f"{rate:,.0f}  ({ratio:.1f}x)" for rate, ratio in zip(mine, ratios, strict=True)], padding=4)
    axes.bar_label(plain, [f"{rate:,.0f}" for rate in theirs], padding=4)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xlabel("tasks a second, 100 tenants")
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend([ours, plain], ["celery-tenancy", "plain Celery"], loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
