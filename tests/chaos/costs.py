"""Tasks that report their true costs: what is sent, and the check that their limit admits no more than it has left."""

import time
from types import SimpleNamespace

import celery_tenancy as ct
from tests.harness.admission import admitted_at, attempt_id

from .limits import LEASE

#: What each second allows.
BUDGET = 30
TENANT, AT_ONCE, ESTIMATES, TRUE_COSTS = "unlimited-costs", 24, (1, 1, 2), (0, 1, 3, 6, 6)


def add_task(app, note):
    tokens = ct.RateLimit(f"{BUDGET}/s", name="tokens", cost="estimate")

    def on_success(self, *_):
        """By now Redis has the report, even if it was away when the task made it."""
        note("cost known", attempt=attempt_id())

    @app.task(name="ask", base=ct.TenantTask, bind=True, shared=False, limits=[tokens], on_success=on_success)
    def ask(self, estimate, true):
        where = {"attempt": attempt_id(), "admitted": admitted_at(), "worker": self.request.hostname}
        note("cost start", estimate=estimate, true=true, **where)
        time.sleep(0.02)
        self.report_cost(tokens, true)


def send_burst(app, dice, outages):
    """The estimates would about fit in one window, and the true costs need nearly three."""
    try:
        for _ in range(AT_ONCE):
            costs = dice.choice(ESTIMATES), dice.choice(TRUE_COSTS)
            app.tasks["ask"].apply_async(costs, tenant=TENANT, ignore_result=True)
    except outages:
        pass


def _runs(facts):
    """Each has the time from which Redis surely knew its true cost, if there is one."""
    known = {each.attempt: each.at for each in facts("cost known")}
    for start in sorted(facts("cost start"), key=lambda start: start.admitted):
        run = SimpleNamespace(**vars(start), known=known.get(start.attempt))
        run.settled = (run.known or run.admitted) + LEASE
        if facts.silences(run):
            run.known = None
        if not facts.losses(run):
            yield run


def overspent(facts):
    """From any start on, each second that has begun allows one budget. Only runs in flight may cost more."""
    runs = list(_runs(facts))
    for index, last in enumerate(runs):
        spent = last.estimate
        for run in reversed(runs[:index]):
            spent += run.true if run.known and run.known < last.admitted else min(run.estimate, run.true)
            allowed = BUDGET * (1 + (last.admitted - run.admitted) // 1)
            if spent > allowed:
                yield f"{spent} was spent from {run.admitted:.3f} to {last.admitted:.3f}, not {allowed:.0f}"
                break
