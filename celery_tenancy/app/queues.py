"""The app's Celery queues, and the ``<queue>.<tier>`` queues that a worker of either backlog has to empty."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import kombu

from ..compat import private
from ..model.errors import ConfigurationError
from ..model.settings import Settings, Tier

_FIFO = ".fifo"


class _Inlet(kombu.Queue):
    """A queue with one more binding. kombu would take it for the queue itself, and skip its declaration."""

    def __hash__(self) -> int:
        return hash(("inlet", self.name))


class Queues:
    def __init__(self, app: Any, settings: Settings, broker: Any) -> None:
        self._app, self._settings, self.tiers = app, settings, settings.tiers
        self._driver, self._transport_options = broker.transport.driver_type, broker.transport_options
        self.default = str(app.conf.task_default_queue)
        self._order = self._transport_options.get("queue_order_strategy") if self._driver == "redis" else None
        #: Whether a worker takes from a queue only while those before it have nothing.
        self.strict_order = self._order in ("priority", "sorted")
        self._predefined = self._transport_options.get("predefined_queues") if self._driver == "sqs" else None
        #: On SQS a queue costs money and needs permissions, so none is made just in case.
        self.are_costly = self._driver == "sqs"

    def rank(self, priority: int, queue: str) -> int:
        """Where the broker would put a message of this priority in the queue. The lowest goes first."""
        if not priority:
            return 0
        if self._driver in ("redis", "memory"):
            # kombu's own four steps only save it keys, so they hold only where they were asked for.
            steps = self._transport_options.get("priority_steps") or range(10)
            return max((step for step in steps if step <= min(priority, 9)), default=0)
        if self._driver == "amqp":
            declared = self.declaration(queue)
            highest = declared.max_priority or (declared.queue_arguments or {}).get("x-max-priority") or 0
            return -max(min(priority, int(highest)), 0)
        return 0

    def _split(self, queue: str) -> tuple[str, str]:
        """SQS knows a FIFO queue by the end of its name, so the tier goes before that."""
        return (queue.removesuffix(_FIFO), _FIFO) if self._driver == "sqs" and queue.endswith(_FIFO) else (queue, "")

    def for_tier(self, queue: str, tier: str) -> str:
        """The broker queue in which a tier's tasks for ``queue`` wait."""
        found = self.tiers.get(tier)
        if found is None or found.queue == queue or self.tier_of_suffix(queue):
            return queue
        stem, ending = self._split(queue)
        return f"{stem}.{tier}{ending}"

    def _all_for_tiers(self, queue: str) -> list[str]:
        return list(dict.fromkeys(self.for_tier(queue, tier) for tier in self.tiers))

    def for_tiers(self, queue: str) -> list[str]:
        return list(filter(self._may_exist, self._all_for_tiers(queue)))

    def _may_exist(self, queue: str) -> bool:
        return not self._predefined or private.sqs_name(self._transport_options, queue) in self._predefined

    def check_predefined(self, served: Iterable[str]) -> None:
        """For the broker backlog, whose tasks wait in the tiers' queues."""
        needed = {name for queue in served for name in self._all_for_tiers(queue)}
        missing = [private.sqs_name(self._transport_options, name) for name in needed if not self._may_exist(name)]
        if missing:
            raise ConfigurationError(
                f"The broker backlog needs a queue for each tier. Add {', '.join(sorted(missing))} to"
                " predefined_queues, or set tenancy_backlog = 'redis', which needs none."
            )

    def tier_of_suffix(self, queue: str) -> Tier | None:
        stem = self._split(queue)[0]
        return next((tier for name, tier in self.tiers.items() if stem.endswith(f".{name}")), None)

    def base(self, queue: str) -> str:
        tier = self.tier_of_suffix(queue)
        if not tier or tier.queue == queue:
            return queue
        stem, ending = self._split(queue)
        return stem.removesuffix(f".{tier.name}") + ending

    def declaration(self, name: str, routed: Any = None) -> Any:
        """The kombu queue of this name. A ``<queue>.<tier>`` is declared as its ``<queue>`` is.

        ``routed`` is the queue that a call was routed to, which the app may not know.
        """
        queues, base = self._app.amqp.queues, self.base(name)
        if name in queues:
            return queues[name]
        if routed is not None and routed.name == name:
            return routed
        if base == name:
            # A registry fills in the settings. The app's own is left alone, since a worker may consume all it has.
            return self._app.amqp.Queues([queues.new_missing(name)])[name]
        own = {"name": name, "exchange": kombu.Exchange(name), "routing_key": name}
        unbound = {"bindings": None, "binding_arguments": None, "alias": None, "no_declare": False}
        return kombu.Queue(**{**self.declaration(base, routed).as_dict(), **own, **unbound})

    def address(self, name: str, key: str | None, routed: Any = None) -> dict[str, Any]:
        """The arguments of a publish that reaches this queue alone.

        RabbitMQ dead-letters a message under its routing key, so there it keeps ``key``, the one that Celery gave it.
        """
        queue = self.declaration(name, routed)
        if self._driver != "amqp" or not key or key == name or queue.no_declare:
            return {"exchange": "", "routing_key": name, "declare": [queue]}
        exchange = kombu.Exchange(f"{name}.tenancy", "fanout", durable=queue.durable, auto_delete=True)
        inlet = _Inlet(**queue.as_dict() | {"exchange": exchange, "bindings": None, "binding_arguments": None})
        return {"exchange": exchange.name, "routing_key": key, "declare": [queue, inlet]}

    def _own_queues(self) -> list[str]:
        return [tier.queue for tier in self.tiers.values() if tier.queue]

    def add_tier_queues(self) -> None:
        """Makes the tiers' own queues known to the app, so that a worker without ``-Q`` serves them."""
        for name in filter(self._may_exist, self._own_queues()):
            if name not in self._app.amqp.queues:
                self._app.amqp.queues.select_add(self.declaration(name))

    def served(self, consumed: Iterable[Any]) -> list[str]:
        """A worker's queues, in its order, given those that it consumes from the broker."""
        names = [queue.name for queue in consumed]
        if not private.has_selection(self._app.amqp.queues):
            names += [name for name in self._own_queues() if not self._may_exist(name)]
        return sorted(names) if self._order == "sorted" else names

    def configured(self) -> set[str]:
        """Every queue that the settings or the tasks name."""
        routes = self._app.conf.task_routes
        routed = [*(routes.values() if isinstance(routes, dict) else ())]
        names = [route.get("queue") if isinstance(route, dict) else route for route in routed]
        names += [getattr(each, "queue", None) for each in (*self._app.tasks.values(), *self.tiers.values())]
        return {*self._app.amqp.queues, *self._settings.queues, *(name for name in names if isinstance(name, str))}
