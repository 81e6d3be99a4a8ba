import click

from . import (
    aborts,
    async_tasks,
    broker_backlog,
    chart,
    costs,
    fairness,
    keys,
    operating,
    preemption,
    rates,
    repairing,
    resolver,
    sending,
    slots,
    throughput,
)
from .bench import results

BENCHMARKS = {
    run.__name__: run
    for run in (
        *(throughput.throughput, sending.sending, throughput.peers, throughput.breadth, throughput.redis_cost),
        *(throughput.tenants, fairness.noisy_neighbour, fairness.shares, fairness.idle, fairness.recovery),
        *(rates.rate_limits, rates.shared_limit, rates.limiter, aborts.abort_latency, aborts.abort_check),
        *(slots.slots, operating.operating, broker_backlog.broker_backlog),
        *(async_tasks.async_tasks, resolver.resolver, repairing.replaying, repairing.usage_cost),
        *(keys.unique, keys.debounce, keys.ordered, costs.true_costs, preemption.preemption),
    )
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--chart", "chart_path", type=click.Path(), help="Draw throughput and sending into this SVG file.")
def main(names, chart_path):
    """Runs the named benchmarks, or all of them, which takes about 45 minutes."""
    for name in names or BENCHMARKS:
        click.secho(name, bold=True)
        BENCHMARKS[name]()
    if chart_path:
        chart.draw(results, chart_path)


main()
