"""Finding the Redis that an app's store lives in."""

from __future__ import annotations

import inspect
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlencode

import kombu
import redis

from ..compat import private
from ..model.errors import ConfigurationError
from ..model.settings import Settings
from ..store.cluster import Address, Primary, SlotPrimary
from ..store.connection import Store
from ..store.keys import key_prefix
from ..store.policy import rules_of
from ..store.reports import Server

parse_url: Callable[[str], dict[str, Any]] = redis.connection.parse_url

_KOMBUS_OPTIONS = frozenset(inspect.signature(kombu.Connection).parameters)


def is_redis(broker: Any) -> bool:
    return broker.transport_cls in ("redis", "rediss", "sentinel")


def open_store(settings: Settings, broker: Any, most_connections: int | None = None) -> Store:
    prefix = key_prefix(settings.key_prefix, broker.transport_options.get("global_keyprefix", ""))
    if settings.redis_url is None:
        primary = _through_kombu(_checked(broker), prefix, {})
    else:
        primary = _at_own_url(settings.redis_url, dict(settings.redis_options), prefix)
    most_connections = most_connections and int(settings.redis_options.get("max_connections") or most_connections)
    return Store(primary, prefix, rules_of(settings), most_connections)


def _checked(broker: Any) -> Any:
    if not is_redis(broker):
        raise ConfigurationError(
            f"tenancy_redis_url is needed: the broker is {broker.transport_cls}, and limits live in Redis."
        )
    if broker.transport_cls != "sentinel" and len(set(broker.alt)) > 1:
        raise ConfigurationError(
            "tenancy_redis_url is needed: broker_url lists several servers, and tasks and limits have to live in one."
            " Set it to one of them, to Sentinel or to a Redis Cluster."
        )
    return broker


def _at_own_url(url: str, options: dict[str, Any], prefix: str) -> Primary:
    """kombu reads the URL as it would a broker's. What it has no name for is redis-py's."""
    try:
        if url.startswith("unix"):
            return Primary(redis.ConnectionPool(**_with_defaults({**options, **parse_url(url)})))
        if url.startswith(("sentinel", "redis+socket")):
            return _through_kombu(kombu.Connection(url, transport_options=options), prefix, {})
        first, *others = (each.strip().partition("?") for each in url.split(";"))
        query = dict(parse_qsl(first[2]))
        kombus = {name: query.pop(name) for name in list(query) if name.startswith("ssl_") or name in _KOMBUS_OPTIONS}
        # kombu would not verify the server's certificate unless it is told to.
        secure = url.startswith("rediss") and {"ssl_cert_reqs": ssl.CERT_REQUIRED}
        connection: Any = kombu.Connection(f"{first[0]}?{urlencode(kombus)}", ssl=secure, transport_options=options)
        if connection.ssl and connection.ssl.get("ssl_cert_reqs", True) is None:
            raise ValueError("ssl_cert_reqs")
        extra = {name: value for name, value in options.items() if name not in kombus}
        extra.update(parse_url(f"redis://?{urlencode(query)}"))
        nodes = [parse_url(other[0]) for other in others]
        return _through_kombu(connection, prefix, extra, [(node["host"], node.get("port", 6379)) for node in nodes])
    except (ValueError, KeyError, TypeError):
        # The library's message may quote a part of the password.
        raise ConfigurationError(
            "tenancy_redis_url cannot be read. Check its port, database and options, percent-encode its password,"
            " and for Sentinel give master_name in tenancy_redis_options."
        ) from None


def _through_kombu(connection: Any, prefix: str, extra: dict[str, Any], others: list[Address] | None = None) -> Primary:
    if connection.transport_cls == "sentinel":
        pool = private.redis_pool(connection)
        options = _with_defaults(pool.connection_kwargs)
        pool.max_connections = options.pop("max_connections")
        pool.connection_kwargs.update(options)
        return Primary(pool)
    options = _with_defaults({**private.redis_options(connection), **extra})
    return SlotPrimary(options, prefix, others or ()) if "host" in options else Primary(redis.ConnectionPool(**options))


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    # Without these, a host that vanishes would hang a worker for good.
    timeouts = {"socket_timeout": options.get("socket_timeout") or 10}
    if "path" not in options:
        timeouts["socket_connect_timeout"] = options.get("socket_connect_timeout") or 5
    # The store has callers wait for a connection, where the pool would raise.
    return {**options, **timeouts, "decode_responses": False, "max_connections": 2**31}


def check_server(server: Server, address: str) -> None:
    """Refuses a Redis on which tasks could be lost."""
    where = f"Redis at {address}"
    if server.version and server.version < (7,):
        raise ConfigurationError(f"{where} is version {server.version[0]}. It must be Redis 7 or later, or Valkey.")
    if (server.may_evict or "").startswith("allkeys"):
        raise ConfigurationError(
            f"{where} may evict waiting tasks: its maxmemory-policy is {server.eviction}. Set it to noeviction."
        )
