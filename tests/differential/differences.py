"""The differences from plain Celery that are on purpose."""

from typing import NamedTuple

BACKLOGS = ("redis", "broker")


class Difference(NamedTuple):
    #: Words from the left of its row in docs/moving.rst.
    row: str
    #: Patterns of the aspects that it may change.
    aspects: tuple
    backlogs: tuple = BACKLOGS


ADDED_FIELDS = Difference(
    "Headers and events have Celery's fields and yours.",
    ("*.tenant", "signal.after_task_publish.headers.tenancy_job"),
)
PROPERTIES = Difference(
    "``request.properties`` is what the broker delivered.",
    (
        *("request.properties.delivery_*", "request.properties.body_encoding", "request.properties.expiration"),
        *("*.properties.argsrepr", "*.properties.kwargsrepr", "request.redelivered", "request.headers.redelivered"),
    ),
)
#: These hold for every scenario.
EVERYWHERE = (ADDED_FIELDS, PROPERTIES)

REDIS = ("redis",)
LATE_RECEIPT = Difference(
    "``task-received`` comes at the prefetch.", ("event.task-received.*", "signal.task_received.*")
)
INSPECT = Difference("``inspect reserved`` and ``scheduled`` list waiting work.", ("outcome",))
REVOKED_REQUEST = Difference(
    "A revoked or expired task ends in the worker that received it.",
    (
        "signal.task_revoked.request.delivery_info.*",
        *(f"stored.{each}" for each in ("worker", "queue", "name", "*args")),
    ),
)
REQUEUE = Difference(
    "``Reject(requeue=True)`` does nothing without ``acks_late``.",
    ("starts on *", "events in *", "signals in a child*", "event.*", "signal.task_*", "request.*", "stored.*"),
)
PROTOCOL_1 = Difference(
    "A request in protocol 1 lacks the fields that came with protocol 2.",
    ("event.task-received.*args", "request.*argsrepr", "request.stamps", "request.group_index", "request.replaced_*"),
)
GROUP_SIGNALS = Difference(
    "``after_task_publish`` follows each member of a group into the broker.",
    ("signal.after_task_publish.headers.compression",),
    ("broker",),
)
REST_OF_CHAIN = Difference("The rest of a revoked or expired task's chain stays ``PENDING``.", ("outcome",))
ON_SUCCESS = Difference("A custom ``Request``'s ``on_success`` is never called.", ("hooks in the request",))
BAD_PRIORITY = Difference("A ``priority`` that is not a number is ignored on Redis.", ("*",))
TEN_PRIORITIES = Difference("A Redis broker rounds priorities down", ("outcome", "starts on *"), REDIS)
DEATH = Difference("decide what follows a death.", ("*",), REDIS)
UNREADABLE = Difference(
    "A task that ``accept_content`` refuses stays ``PENDING``.",
    ("signals in worker1*", "events in *", "signal.task_failure.*", "event.task-failed.*", "stored.*"),
    REDIS,
)
