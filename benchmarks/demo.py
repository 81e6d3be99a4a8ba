"""One noisy neighbour, first on plain Celery and then on celery-tenancy. Run it with ``tox -e demo``."""

import statistics
import time

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from .fleets import OURS, PLAIN, fleet_of, send_all, start_worker

FLOOD, SECONDS, SLOTS = 1000, 0.02, 4
NOISY, QUIET, SENDS, GAP = "free-noisy", ("free-ann", "free-bob", "pro-cleo"), 8, 0.15
COLOURS = dict(zip((NOISY, *QUIET), ("red", "cyan", "green", "magenta"), strict=True))


def run(project, title, console):
    """For each tenant, when each of its tasks was sent and when it started."""
    total, sent = FLOOD + SENDS * len(QUIET), {}
    with Progress(console=console, transient=True) as progress:
        bar = progress.add_task(f"{title}: starting Redis and a worker", total=total)
        with fleet_of(project) as fleet:
            start_worker(fleet, pool="prefork", size=SLOTS)
            progress.update(bar, description=f"{title}: running")
            began = time.time()
            send_all(fleet.work, [(NOISY, SECONDS, number) for number in range(FLOOD)])
            calls = [(tenant, SECONDS, number) for number in range(SENDS) for tenant in QUIET]
            while (done := len(fleet.history("ran"))) < total:
                if calls:
                    tenant, _, number = call = calls.pop(0)
                    sent[tenant, number] = time.time()
                    fleet.work.delay(*call)
                progress.update(bar, completed=done)
                time.sleep(GAP)
            return {
                tenant: [
                    (sent.get((tenant, event.number), began) - began, event.at - began)
                    for event in fleet.history("ran", tenant=tenant)
                ]
                for tenant in COLOURS
            }


def timeline(tenant, tasks, length, width):
    cells = [" "] * width
    for sent, started in tasks:
        for cell in range(int(sent / length * width), int(started / length * width)):
            cells[cell] = "·"
    for _, started in tasks:
        cells[int(started / length * width)] = "█"
    return Text("".join(cells), style=COLOURS[tenant])


def shown(seconds):
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def draw(title, tenants, console):
    width = min(console.width, 130) - 36
    length = max(started for tasks in tenants.values() for _, started in tasks) * 1.001
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    table.add_column("tenant")
    table.add_column(f"0 s{length:>{width - 5}.1f} s", no_wrap=True)
    table.add_column("mean wait", justify="right")
    table.add_column("longest", justify="right")
    for tenant, tasks in tenants.items():
        waits = [started - sent for sent, started in tasks]
        table.add_row(tenant, timeline(tenant, tasks, length, width), shown(statistics.mean(waits)), shown(max(waits)))
    console.print(table, "")
    return max(started - sent for tenant in QUIET for sent, started in tenants[tenant])


def main():
    console = Console(highlight=False)
    console.print(
        f"One tenant sends {FLOOD:,} tasks of {shown(SECONDS)} to a worker with {SLOTS} slots.\n"
        f"Meanwhile three others send {SENDS} each.   · waiting   █ running\n"
    )
    plain, ours = (
        draw(title, run(project, title, console), console)
        for project, title in ((PLAIN, "Plain Celery"), (OURS, "celery-tenancy"))
    )
    console.print(f"The quiet tenants waited up to {shown(plain)} on plain Celery, and [bold]{shown(ours)}[/] here.")


if __name__ == "__main__":
    main()
