import time

import click

from . import (
    aborts,
    broker_backlog,
    canvas,
    chart,
    costs,
    dashboard,
    fairness,
    features,
    keys,
    latency,
    measuring,
    operating,
    preemption,
    rates,
    redis_cost,
    repairing,
    resolver,
    sending,
    slots,
    throughput,
)

BENCHMARKS = {
    run.__name__: run
    for run in (
        *(throughput.throughput, sending.sending, canvas.canvas, broker_backlog.broker_backlog),
        *(redis_cost.redis_cost, redis_cost.usage_cost, latency.latency, features.features),
        *(throughput.async_tasks, throughput.peers, throughput.breadth, throughput.tenants),
        *(fairness.noisy_neighbour, fairness.shares, fairness.idle, fairness.recovery),
        *(rates.rate_limits, rates.shared_limit, rates.limiter, broker_backlog.broker_limits),
        *(aborts.abort_latency, aborts.abort_check, slots.slots, resolver.resolver),
        *(keys.unique, keys.debounce, keys.ordered, costs.true_costs, preemption.preemption),
        *(operating.operating, dashboard.dashboard, repairing.replaying),
    )
}
LISTING = "\b\n" + "\n".join(f"{name:<16}{run.__doc__}" for name, run in BENCHMARKS.items())


@click.command(epilog=LISTING)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="How often each side is measured.")
@click.option("--only", multiple=True, help="Only the rows with this name, in which * is any text.")
@click.option("--against", multiple=True, help="Of a row's other sides, only those whose name has this text.")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies loads and durations.")
@click.option("--chart", "chart_path", type=click.Path(), help="Draw throughput and sending into this SVG file.")
def main(names, chart_path, **options):
    """Runs the named benchmarks, or all of them.

    The sides of a comparison take turns. A figure is the median of the rounds, with the lowest and the highest. A ratio
    is the first side's figure over that side's, round by round. To see that a benchmark runs, give it --scale 0.05
    --rounds 1.
    """
    vars(measuring.options).update(options)
    for name in names or BENCHMARKS:
        click.secho(name, bold=True)
        started = time.monotonic()
        BENCHMARKS[name]()
        click.secho(f"  ({time.monotonic() - started:.0f} s)", dim=True)
    if unknown := set(options["only"]) - measuring.matched:
        raise click.UsageError(f"No row can be picked by {', '.join(map(repr, sorted(unknown)))}.")
    if chart_path:
        chart.draw(measuring.results, chart_path)


main()
