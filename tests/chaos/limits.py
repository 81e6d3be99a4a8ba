"""The limits of the load, as plain data: the project declares them, and the checker holds the history to them."""

from typing import NamedTuple


class Limit(NamedTuple):
    name: str
    #: A cap, or the cost that one period allows.
    most: int
    #: In seconds. A cap has none.
    period: int | None = None
    algorithm: str = "sliding"
    #: It applies to these tasks, or else to each tenant of a tier.
    tasks: tuple[str, ...] = ()
    tier: str | None = None
    by_user: bool = False
    has_cost: bool = False

    def group_of(self, step):
        """None if the limit does not apply to the step."""
        if self.tier:
            return step.tenant if tier_of(step.tenant) == self.tier else None
        if step.task in self.tasks:
            return step.user if self.by_user else "all"
        return None

    def cost_of(self, step):
        return step.cost if self.has_cost else 1

    @property
    def largest_cost(self):
        return LARGEST_COST if self.has_cost else 1


def tier_of(tenant):
    return tenant.partition("-")[0]


LARGEST_COST = 3
WEIGHTS = {"free": 1, "pro": 5, "unlimited": 2}

# Low enough for a busy machine to reach, and high enough that 15% more is at least one more start.
LIMITS = (
    Limit("free rate", 14, 1, tier="free"),
    Limit("pro cap", 3, tier="pro"),
    Limit("vendor", 30, 1, tasks=("call_vendor", "sync"), has_cost=True),
    Limit("user rate", 7, 1, tasks=("notify", "sync"), by_user=True),
    Limit("fixed", 7, 1, "fixed", tasks=("report",)),
    Limit("smooth", 10, 1, "smooth", tasks=("crawl",)),
    Limit("hourly", 3, 3600, tasks=("invoice",)),
    Limit("exports", 2, tasks=("export", "sync")),
    Limit("user cap", 1, tasks=("edit", "sync"), by_user=True),
)
NAMED = {limit.name: limit for limit in LIMITS}

LEASE = 2
POOL_SIZE = 4
#: The task that may be preempted, and after how long a wait.
PREEMPTIBLE, PREEMPT_AFTER = "long", 0.1
#: The default, which the load leaves alone.
MAX_DELIVERIES = 3
MAX_COUNTDOWN = 1
RETRY_COUNTDOWN = 0.05
#: How long a task that is to be revoked waits for its abort signal.
PATIENCE = 15
#: Celery looks for dead children every 5 s, may need two looks, and then waits ``worker_lost_wait``.
CHILD_RECOVERY = 11
