"""What the package keeps for each Celery app: its settings, its link to Redis and its tier cache."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import kombu
import redis
from kombu.utils.functional import LRUCache

from ..rules.errors import ConfigurationError
from ..rules.settings import Settings, given_settings, parse_settings, tier_named
from ..rules.text import brief
from ..store.link import Link, key_prefix
from ..store.policy import rules_of
from . import private

logger = logging.getLogger(__name__)

TIER_CACHE_SECONDS, TIER_CACHE_SIZE = 60, 200_000
_REDIS_TRANSPORTS = ("redis", "rediss", "sentinel")
_CLUSTER_REFUSAL = "Redis Cluster is not supported. Point tenancy_redis_url at a single Redis, or at Sentinel."


class Runtime:
    def __init__(self, app: Any) -> None:
        self.app = app
        #: Set once a task of one of our base classes is bound to the app.
        self.has_tasks = False
        self._tiers: Any = LRUCache(TIER_CACHE_SIZE)

    @cached_property
    def _given(self) -> list[tuple[str, Any]]:
        return given_settings(*private.configuration_keys(self.app))

    @property
    def in_use(self) -> bool:
        return self.has_tasks or bool(self._given)

    @cached_property
    def settings(self) -> Settings:
        return parse_settings(self._given)

    @cached_property
    def broker(self) -> Any:
        """A description of the broker. It is never connected."""
        return self.app.connection_for_write()

    @cached_property
    def default_queue(self) -> str:
        return str(self.app.conf.task_default_queue)

    @property
    def broker_is_redis(self) -> bool:
        return self.broker.transport_cls in _REDIS_TRANSPORTS

    def is_own_broker(self, options: Mapping[str, Any]) -> bool:
        """False if a send's ``connection`` or ``producer`` leads elsewhere. The workers there adopt its message."""
        connection = options.get("connection") or getattr(options.get("producer"), "connection", None)
        return connection is None or bool(connection.as_uri() == self.broker.as_uri())

    @cached_property
    def in_broker(self) -> bool:
        """Whether tasks wait in the broker, rather than in Redis."""
        backlog = self.settings.backlog
        return backlog == "broker" if backlog else not self.broker_is_redis

    @property
    def longest_countdown(self) -> float:
        """For the broker backlog: well under the time after which the broker takes a message back."""
        visibility = self.broker.transport_options.get("visibility_timeout")
        return min(self.settings.max_countdown, visibility / 4 if visibility else math.inf)

    @cached_property
    def link(self) -> Link:
        return self.new_link()

    def new_link(self) -> Link:
        pool = self._new_pool()
        pool.max_connections = 2**31
        options = pool.connection_kwargs
        # Without these, a host that vanishes would hang a worker for good.
        options["socket_timeout"] = options.get("socket_timeout") or 10
        if "path" not in options:
            options["socket_connect_timeout"] = options.get("socket_connect_timeout") or 5
        options["decode_responses"] = False
        global_prefix = self.broker.transport_options.get("global_keyprefix", "")
        return Link(pool, key_prefix(self.settings.key_prefix, global_prefix), rules_of(self.settings))

    def _new_pool(self) -> Any:
        url, options = self.settings.redis_url, dict(self.settings.redis_options)
        if url is None and self.broker_is_redis:
            return private.redis_pool(self.broker)
        if url is None and "cluster" in str(self.broker.transport_cls):
            raise ConfigurationError(_CLUSTER_REFUSAL)
        if url is None:
            raise ConfigurationError(
                f"tenancy_redis_url is needed: the broker is {self.broker.transport_cls}, and limits live in Redis."
            )
        try:
            if url.startswith(("sentinel", "redis+socket")):
                return private.redis_pool(kombu.Connection(url, transport_options=options))
            return redis.ConnectionPool.from_url(url, **options)
        except ValueError:
            # The library's message may quote a part of the password.
            raise ConfigurationError(
                "tenancy_redis_url cannot be read. Check its port and database, percent-encode its password,"
                " and for Sentinel give master_name in tenancy_redis_options."
            ) from None

    def check_server(self, server: Any) -> None:
        """Refuses a Redis on which tasks could be lost."""
        where = f"Redis at {self.link.address}"
        if server.cluster:
            raise ConfigurationError(_CLUSTER_REFUSAL)
        if server.version and server.version < (7,):
            raise ConfigurationError(f"{where} is version {server.version[0]}. It must be Redis 7 or later, or Valkey.")
        if (server.may_evict or "").startswith("allkeys"):
            raise ConfigurationError(
                f"{where} may evict waiting tasks: its maxmemory-policy is {server.eviction}. Set it to noeviction."
            )

    def resolve_tier(self, tenant: str) -> str | None:
        """The resolver's latest good answer, if there is one."""
        resolver = self.settings.tier_resolver
        if resolver is None:
            return None
        tier, fresh_until = self._tiers.get(tenant, (None, 0))
        if time.monotonic() >= fresh_until:
            tier = self._ask(resolver, tenant, tier)
            self._tiers[tenant] = (tier, time.monotonic() + TIER_CACHE_SECONDS)
        return tier  # type: ignore[no-any-return]

    def _ask(self, resolver: Any, tenant: str, last_known: str | None) -> str | None:
        try:
            answer = resolver(tenant)
        except Exception:
            logger.exception("tenancy_tier_resolver failed for tenant %r, which keeps its tier.", tenant)
            return last_known
        if answer is None:
            return self.settings.default_tier
        tier = tier_named(self.settings, answer)
        if tier is None:
            logger.error("tenancy_tier_resolver gave the unknown tier %s for tenant %r.", brief(answer), tenant)
        return tier or last_known

    def queue(self, name: str) -> Any:
        """The kombu queue of this name. A ``<queue>.<tier>`` is declared as its ``<queue>`` is."""
        queues = self.app.amqp.queues
        if name in queues:
            return queues[name]
        base = queues.get(self.settings.base_queue(name))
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
        for tier in self.settings.tiers.values():
            if tier.queue and tier.queue not in self.app.amqp.queues:
                self.app.amqp.queues.select_add(self.queue(tier.queue))

    def tier_queues(self, queue: str) -> list[str]:
        """The broker queues in which the tiers' tasks for ``queue`` wait."""
        return list(dict.fromkeys(self.settings.tier_queue(queue, tier) for tier in self.settings.tiers))


def runtime_of(app: Any) -> Runtime:
    try:
        return app.tenancy_runtime  # type: ignore[no-any-return]
    except AttributeError:
        runtime = app.tenancy_runtime = Runtime(app)
        return runtime
