"""A slot processor's lock, progress and done keys."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from ..model.slots import Failure, Progress
from .connection import Store, pack, unpack
from .retries import endlessly
from .work import Grant


class LockLost(Exception):
    """The processor was reset, or another run has taken over."""


class SlotState(NamedTuple):
    progress: Progress | None
    running: bool
    paused: bool
    ticked: int | None


def _progress(packed: bytes | None) -> Progress | None:
    if not packed:
        return None
    fields = unpack(packed)
    failures = {name: [Failure(**each) for each in fields[name]] for name in ("retrying", "failed")}
    return Progress(**{**fields, **failures})


def _keys(store: Store, name: str, label: str) -> str:
    return f"{store.prefix}slot_keys:{label}:{name}"


class SlotLock:
    """One run's hold on a processor. ``now`` and ``paused`` are as of its last call."""

    def __init__(self, store: Store, name: str, grant: Grant | None, patience: float) -> None:
        holder = (grant.worker, grant.ticket) if grant else ("", uuid.uuid4().hex)
        self._store, self._name, self._request = store, name, (name, holder, round(patience * 1000))
        self._epoch = self.now = 0
        self.paused = False
        self.progress: Progress | None = None
        self.asked_to_retry: list[str] = []

    def acquire(self) -> bool:
        summary, *progress = self._store.run("slots/lock", self._request)
        if not unpack(summary):
            return False
        self.now, self._epoch, self.paused, self.asked_to_retry = unpack(summary)
        self.progress = _progress(progress[0])
        return True

    def done_keys(self, label: str) -> set[bytes]:
        with self._store.client() as client:
            return set(client.sscan_iter(_keys(self._store, self._name, label), count=2000))

    def save(
        self,
        progress: Progress,
        *,
        label: str = "",
        done: Sequence[bytes] = (),
        forget: Sequence[str] = (),
        unlock: bool = False,
    ) -> None:
        request = (*self._request, self._epoch, label, done, forget, self.asked_to_retry, unlock)
        reply = self._store.call("slots/save", request, [pack(asdict(progress))], endlessly())
        if reply:
            self.now, self.paused = reply
            self.asked_to_retry = []
        elif not unlock:
            raise LockLost


def read(store: Store, name: str) -> SlotState:
    with store.client() as client:
        progress, holder, paused, ticked = client.hmget(
            f"{store.prefix}slots:{name}", "progress", "holder", "paused", "ticked"
        )
        worker, ticket = unpack(holder) if holder else (None, None)
        running = worker == "" or (worker is not None and client.hexists(f"{store.prefix}held:{worker}", ticket))
    return SlotState(_progress(progress), running, paused is not None, int(ticked) if ticked else None)


def set_paused(store: Store, name: str, paused: bool) -> None:
    with store.client() as client:
        if paused:
            client.hset(f"{store.prefix}slots:{name}", "paused", 1)
        else:
            client.hdel(f"{store.prefix}slots:{name}", "paused")


def ask_to_retry(store: Store, name: str, failures: Sequence[Failure]) -> None:
    with store.client() as client:
        client.sadd(f"{store.prefix}slot_retries:{name}", *[failure.label for failure in failures])


def reset(store: Store, name: str) -> None:
    store.call("slots/reset", (name,))
