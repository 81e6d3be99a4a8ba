"""Finding the node of a Redis Cluster that serves a store. All of a store's keys are in one hash slot."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

import redis
from redis import exceptions
from redis.crc import key_slot

from ..model.errors import ConfigurationError

Address = tuple[str, int]

#: How long a node is given to say who serves what, before the next is asked.
ASKING_TIMEOUT = 2

#: Declared with every script, under the store's prefix, and never written. While a slot migrates, Redis refuses a
#: script that declares a missing key. Otherwise it would start it, and fail it at the first key that has moved.
ABSENT_KEY = "absent"

_REDIRECTS = (exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError)


def is_redirect(error: BaseException) -> bool:
    """Whether the cluster refused a command, whole, because its slot is moving or has no primary yet."""
    if isinstance(error, _REDIRECTS):
        return not isinstance(error, exceptions.MasterDownError)
    # redis-py 5 has no classes for these outside its own cluster client.
    return bool(re.search(r"(?:^|caused error: )(?:MOVED|ASK|TRYAGAIN|CLUSTERDOWN) ", str(error)))


class Primary:
    """Where a store's commands go. By itself it never moves, which suits Sentinel's pool and a Unix socket."""

    is_in_cluster = False

    def __init__(self, pool: redis.ConnectionPool) -> None:
        self.pool = pool

    def find(self) -> redis.ConnectionPool:
        return self.pool

    def doubt(self) -> None:
        """A command has failed, so the next ``find`` has to ask."""


class SlotPrimary(Primary):
    """Asks on first use whether the server is in a cluster, and if so follows the slot of ``key`` from then on."""

    def __init__(self, options: Mapping[str, Any], key: str, others: Sequence[Address] = ()) -> None:
        super().__init__(redis.ConnectionPool(**options))
        self._options, self._slot = options, key_slot(key.encode())
        self._address: Address = (options["host"], options["port"])
        self._nodes = self._given = list(dict.fromkeys([self._address, *others]))
        self._in_doubt = True

    def doubt(self) -> None:
        self._in_doubt = self._in_doubt or self.is_in_cluster

    def find(self) -> redis.ConnectionPool:
        if self._in_doubt:
            *firsts, last = self._nodes
            for node in firsts:
                try:
                    self._ask(node, ASKING_TIMEOUT)
                    return self.pool
                except (exceptions.ConnectionError, exceptions.TimeoutError):
                    continue
            self._ask(last, self._options["socket_timeout"])
        return self.pool

    def _pool_at(self, node: Address, **changes: Any) -> redis.ConnectionPool:
        return redis.ConnectionPool(**{**self._options, "host": node[0], "port": node[1], **changes})

    def _ask(self, node: Address, timeout: float) -> None:
        pool = self._pool_at(node, socket_timeout=timeout, socket_connect_timeout=min(timeout, 5))
        connection: Any = pool.make_connection()
        try:
            connection.send_command("CLUSTER", "SLOTS")
            self._learn(node[0], connection.read_response())
        except exceptions.ResponseError as error:
            if self.is_in_cluster or str(error).startswith("BUSY"):
                raise
            if len(self._given) > 1:
                raise ConfigurationError(
                    f"tenancy_redis_url lists several servers, but {node[0]}:{node[1]} is not in a cluster."
                    " Tasks and limits have to live in one place: name one server, or use Sentinel."
                ) from None
        finally:
            connection.disconnect()
        self._in_doubt = False

    def _learn(self, asked: str, ranges: list[Any]) -> None:
        address, nodes = self._address, set()
        for first, last, *servers in ranges:
            # A node that does not know its own address leaves it empty.
            found = [(host.decode() if host else asked, port) for host, port, *_ in servers]
            nodes.update(found)
            address = found[0] if first <= self._slot <= last else address
        others = random.sample(sorted(nodes - {address}), len(nodes - {address}))
        # The next question comes when the primary has failed, so it is asked after the others.
        self._nodes, self.is_in_cluster = list(dict.fromkeys([*others, address, *self._given])), True
        if address != self._address:
            self._address, self.pool = address, self._pool_at(address)
