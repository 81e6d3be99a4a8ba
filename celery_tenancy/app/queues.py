"""The app's Celery queues, and the ``<queue>.<tier>`` queues that a worker of either backlog has to empty."""

from __future__ import annotations

from typing import Any

import kombu

from ..model.settings import Settings, Tier


class Queues:
    def __init__(self, app: Any, settings: Settings, broker: Any) -> None:
        self._driver, self._transport_options = broker.transport.driver_type, broker.transport_options
        self._app, self._settings, self.tiers = app, settings, settings.tiers
        self.default = str(app.conf.task_default_queue)

    def rank(self, priority: int | None, queue: str) -> int:
        """Where the broker would put a message of this priority in the queue. The lowest goes first."""
        if not priority:
            return 0
        if self._driver == "redis":
            # kombu's own four steps only save it keys, so they hold only where they were asked for.
            steps = self._transport_options.get("priority_steps") or range(10)
            return max((step for step in steps if step <= min(priority, 9)), default=0)
        if self._driver == "amqp":
            declared = self.declaration(queue)
            highest = declared.max_priority or (declared.queue_arguments or {}).get("x-max-priority") or 0
            return -max(min(priority, int(highest)), 0)
        return 0

    def for_tier(self, queue: str, tier: str) -> str:
        """The broker queue in which a tier's tasks for ``queue`` wait."""
        found = self.tiers.get(tier)
        return queue if found is None or found.queue == queue or self.tier_of_suffix(queue) else f"{queue}.{tier}"

    def for_tiers(self, queue: str) -> list[str]:
        return list(dict.fromkeys(self.for_tier(queue, tier) for tier in self.tiers))

    def tier_of_suffix(self, queue: str) -> Tier | None:
        return next((tier for name, tier in self.tiers.items() if queue.endswith(f".{name}")), None)

    def base(self, queue: str) -> str:
        tier = self.tier_of_suffix(queue)
        return queue.removesuffix(f".{tier.name}") if tier and tier.queue != queue else queue

    def declaration(self, name: str) -> Any:
        """The kombu queue of this name. A ``<queue>.<tier>`` is declared as its ``<queue>`` is."""
        queues = self._app.amqp.queues
        if name in queues:
            return queues[name]
        base = queues.get(self.base(name))
        if base is None:
            return queues.new_missing(name)
        return kombu.Queue(
            name,
            kombu.Exchange(name),
            name,
            durable=base.durable,
            queue_arguments=base.queue_arguments,
            max_priority=base.max_priority,
        )

    def add_tier_queues(self) -> None:
        """Makes the tiers' own queues known to the app, so that a worker without ``-Q`` serves them."""
        for tier in self.tiers.values():
            if tier.queue and tier.queue not in self._app.amqp.queues:
                self._app.amqp.queues.select_add(self.declaration(tier.queue))

    def configured(self) -> set[str]:
        """Every queue that the settings or the tasks name."""
        routes = self._app.conf.task_routes
        routed = [*(routes.values() if isinstance(routes, dict) else ())]
        names = [route.get("queue") if isinstance(route, dict) else route for route in routed]
        names += [getattr(each, "queue", None) for each in (*self._app.tasks.values(), *self.tiers.values())]
        return {*self._app.amqp.queues, *self._settings.queues, *(name for name in names if isinstance(name, str))}
