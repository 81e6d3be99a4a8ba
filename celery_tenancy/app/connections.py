"""Finding the Redis that an app's store lives in."""

from __future__ import annotations

from typing import Any

import kombu
import redis

from ..compat import private
from ..model.errors import ConfigurationError
from ..model.settings import Settings
from ..store.connection import Store
from ..store.keys import key_prefix
from ..store.policy import rules_of
from ..store.reports import Server

_CLUSTER_REFUSAL = "Redis Cluster is not supported. Point tenancy_redis_url at a single Redis, or at Sentinel."


def is_redis(broker: Any) -> bool:
    return broker.transport_cls in ("redis", "rediss", "sentinel")


def open_store(settings: Settings, broker: Any) -> Store:
    pool = _new_pool(settings, broker)
    pool.max_connections = 2**31
    options = pool.connection_kwargs
    # Without these, a host that vanishes would hang a worker for good.
    options["socket_timeout"] = options.get("socket_timeout") or 10
    if "path" not in options:
        options["socket_connect_timeout"] = options.get("socket_connect_timeout") or 5
    options["decode_responses"] = False
    global_prefix = broker.transport_options.get("global_keyprefix", "")
    return Store(pool, key_prefix(settings.key_prefix, global_prefix), rules_of(settings))


def _new_pool(settings: Settings, broker: Any) -> Any:
    url, options = settings.redis_url, dict(settings.redis_options)
    if url is None and is_redis(broker):
        return private.redis_pool(broker)
    if url is None and "cluster" in str(broker.transport_cls):
        raise ConfigurationError(_CLUSTER_REFUSAL)
    if url is None:
        raise ConfigurationError(
            f"tenancy_redis_url is needed: the broker is {broker.transport_cls}, and limits live in Redis."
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


def check_server(server: Server, address: str) -> None:
    """Refuses a Redis on which tasks could be lost."""
    where = f"Redis at {address}"
    if server.cluster:
        raise ConfigurationError(_CLUSTER_REFUSAL)
    if server.version and server.version < (7,):
        raise ConfigurationError(f"{where} is version {server.version[0]}. It must be Redis 7 or later, or Valkey.")
    if (server.may_evict or "").startswith("allkeys"):
        raise ConfigurationError(
            f"{where} may evict waiting tasks: its maxmemory-policy is {server.eviction}. Set it to noeviction."
        )
