"""What a seed stands for, as plain values. All times are whole milliseconds from the scenario's start."""

from collections import Counter
from dataclasses import dataclass, field, fields

WEIGHTED, ROUND_ROBIN, STRICT = "weighted-fair-queue", "round-robin", "strict-priority"
#: When each scenario starts: a midnight that is still to come, so that Celery takes no ``expires`` for past.
EPOCH = 30_000 * 86_400_000


class Brief:
    """Shows only the fields that differ from their defaults."""

    def __str__(self):
        values = [(each, getattr(self, each.name)) for each in fields(self)]
        return " ".join(f"{each.name}={_shown(value)}" for each, value in values if value != each.default)


def _shown(value):
    return ",".join(map(str, value)) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Rate:
    #: Each is a limit and a period.
    windows: tuple
    algorithm: str = "sliding"
    burst: int = 1

    @property
    def texts(self):
        return [f"{limit}/{period / 1000:g}s" for limit, period in self.windows]

    def __str__(self):
        return f"{'+'.join(self.texts)}:{self.algorithm}" + f":{self.burst}" * (self.burst > 1)


@dataclass(frozen=True)
class Limit(Brief):
    """It has a rate or a cap."""

    rate: Rate | None = None
    cap: int | None = None
    #: "user" or "tenant".
    by: str | None = None
    priced: bool = False


@dataclass(frozen=True)
class Terms(Brief):
    """Those of a tier, or of a queue."""

    weight: float = 1
    cap: int | None = None
    rate: Rate | None = None


@dataclass(frozen=True)
class Key(Brief):
    #: "unique", "debounce" or "ordered".
    kind: str
    by: str = "tenant"
    until: str = "start"
    keep: str = "first"
    quiet: int = 0
    max_wait: int = 0
    #: Tasks that share a name share their order.
    name: str | None = None
    on_failure: str = "continue"


@dataclass(frozen=True)
class Task(Brief):
    limits: tuple = ()
    #: Celery's own ``rate_limit``, a second.
    per_second: int | None = None
    key: Key | None = None
    preemptible: bool = False


@dataclass(frozen=True)
class Code:
    """One version of an app. The tenant "pro-1" is in the tier "pro"."""

    tiers: dict
    tasks: dict
    limits: dict = field(default_factory=dict)
    queues: dict = field(default_factory=dict)
    scheduling: str = WEIGHTED

    def __str__(self):
        tables = {"tier": self.tiers, "queue": self.queues, "limit": self.limits, "task": self.tasks}
        rows = [f"{kind} {name}: {value}" for kind, table in tables.items() for name, value in table.items()]
        return "\n        ".join([self.scheduling, *rows])


@dataclass(frozen=True)
class Send(Brief):
    tenant: str | None
    task: str
    #: How long each of its runs takes.
    takes: int
    queue: str = "celery"
    user: int = 0
    cost: int = 1
    priority: int = 5
    countdown: int = 0
    expires: int | None = None
    #: How its first runs end: "fail", "return", "reject", "die", a ``Wait`` or a ``Retry``. The next completes.
    endings: tuple = ()
    #: What each run reports to its priced limits as it ends.
    true_cost: int | None = None
    #: How long it takes to reach a checkpoint, once it is asked to step aside.
    stops_after: int = 0
    #: Another task follows it, so it is never merged.
    linked: bool = False
    #: If its failure holds its key: "replay" or "discard", and after how long.
    repair: tuple = ("discard", 100)


@dataclass(frozen=True)
class Wait:
    """``RetryAfter``."""

    milliseconds: int
    limit: str | None = None


@dataclass(frozen=True)
class Retry:
    countdown: int


@dataclass(frozen=True)
class Stream(Brief):
    """Keeps ``size`` tasks unfinished until the horizon. With ``rests``, it waits for all, rests, and sends again."""

    send: Send
    size: int
    rests: int | None = None


@dataclass
class Scenario:
    code: Code
    #: Each is its queues and its number of slots.
    workers: list
    #: Each is a time, the name of a method of ``Play``, and its arguments.
    actions: list
    kind: str = "case"
    lease: int = 30_000
    preempt_after: int = 1000
    #: Whether workers claim short tasks before they have slots for them.
    claims_ahead: bool = False
    #: When streams end. They go on past it while the ``unlucky`` task waits.
    horizon: int | None = None
    #: What tenants compete for, and what is compared with the reference: "tasks", "time" or "cost".
    measure: str = "tasks"
    #: Tenants that always have a task that could start, and so are owed their whole share.
    backlogged: tuple = ()
    #: Shares are measured from then on.
    since: int = 0
    #: The name of a task that is hard to fit in.
    unlucky: str | None = None
    #: A tenant that must not feel what the others bring. Each of a worker's calls to Redis then takes a millisecond.
    bystander: str | None = None

    @property
    def sends(self):
        listed = [send for _, name, *details in self.actions if name == "send" for send in details[0]]
        return listed + [details[0].send for _, name, *details in self.actions if name == "stream"]

    def __str__(self):
        lines = [f"{self.kind}, {self.code}", *(f"worker: {slots} slots, {queues}" for queues, slots in self.workers)]
        for at, name, *details in sorted(self.actions, key=lambda action: action[0]):
            if name == "send":
                kinds = Counter(f"{send.tenant}/{send.task}/{send.queue}" for send in details[0])
                details = [f"{count} x {kind}" for kind, count in kinds.items()]
            lines.append(f"at {at}: {name} {' '.join(map(str, details))}")
        return "\n    ".join(lines)
