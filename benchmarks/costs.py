"""What is truly spent under a limit whose estimates are wrong. The clock is moved, so ten minutes take seconds."""

import random

from celery import Celery

from .fleets import scratch_redis, send_all
from .measuring import report, scaled, wanted

A_MINUTE, MINUTES, SLOTS, SECONDS = 2000, 10, 8, 3
LEAST, MOST = 15, 60


def spent_under(algorithm, bias, minutes):
    """Each estimate is its true cost times 3 to a power in ``bias``. A run reports as it ends."""
    from celery_tenancy import RateLimit, TenantTask
    from celery_tenancy.store import work
    from tests.harness.simulation import ScriptWorker, stop_clock

    dice, limit = random.Random(1), RateLimit(f"{A_MINUTE}/m", name="tokens", cost="estimate", algorithm=algorithm)
    with scratch_redis() as server, Celery(broker=server.url) as app:

        @app.task(base=TenantTask, limits=[limit], shared=False)
        def ask(true, estimate):
            pass

        def report_at_the_end(claim):
            attempt, stop = claim.attempt, claim.attempt.stop

            def report_and_stop(*how):
                work.report_cost(worker.store, attempt.grant, "tokens", claim.label, insist=True)
                stop(*how)

            attempt.stop = report_and_stop

        stop_clock(app)
        worker, costs = ScriptWorker(app), [dice.randint(LEAST, MOST) for _ in range(70 * minutes)]
        send_all(ask, ((true, true * 3 ** dice.uniform(*bias)) for true in costs))
        runs = worker.run(len(costs), SLOTS, lambda _: SECONDS, report_at_the_end, within=60 * minutes - 0.001)
        return sum(run.label for run in runs)


def true_costs():
    """What is truly spent under a limit whose estimates are wrong."""
    minutes = scaled(MINUTES)
    allowed = A_MINUTE * minutes
    report(f"what {SLOTS} runs in flight can cost", "% of limit", 100 * SLOTS * MOST / allowed)
    for algorithm in ("sliding", "fixed", "smooth"):
        for name, bias in {"off by up to 3x": (-1, 1), "3x too high": (1, 1), "3x too low": (-1, -1)}.items():
            if wanted(row := f"{algorithm}, estimates {name}"):
                report(row, "% of limit", 100 * spent_under(algorithm, bias, minutes) / allowed)
