"""How fast a worker drains a backlog that was filled before it started.

A backlog is filled once, and each round starts a fresh Redis from a snapshot of it, and a fresh worker.
"""

import functools
import sys
import uuid
from bisect import bisect_left
from types import SimpleNamespace

import kombu

from tests.harness.history import History
from tests.harness.processes import Process, until

from .fleets import fleet_of, scratch_redis, snapshot_of, start_worker
from .measuring import in_a_process, options, scaled
from .projects.loads import MARK_EVERY, calls

BACKLOG, WARM_UP, STEADY = 30_000, 0.4, 2
PEERS = "benchmarks.projects.peers"


def steady_state(worker, server, history, count, every=MARK_EVERY):
    """Tasks a second, and Redis's microseconds a task.

    The rate leaves out the warm-up, and the backlog's last tenth if the worker gets that far.
    """
    marks, cpu = count // every, server.cpu_seconds()

    def window():
        if not worker.alive:
            raise RuntimeError(f"The worker exited:\n{worker.log()}")
        times = sorted(mark.at for mark in history("mark"))[: marks - marks // 10]
        is_drained = len(times) == marks - marks // 10
        times = times[min(bisect_left(times, times[0] + WARM_UP), marks // 10) :] if times else []
        return times if is_drained or (len(times) > 5 and times[-1] - times[0] >= STEADY * options.scale) else None

    times = until(window, "the backlog to drain", 300, pause=0.2)
    return SimpleNamespace(
        rate=(len(times) - 1) * every / (times[-1] - times[0]),
        cpu=(server.cpu_seconds() - cpu) / (len(history("mark")) * every) * 1e6,
    )


def _fill(project, task, load, **config):
    with fleet_of(project, **config) as fleet:
        for args in calls(*load):
            fleet.app.tasks[task].delay(*args)
        return snapshot_of(fleet.redis)


@functools.cache
def _filled(*args, **config):
    return in_a_process(_fill, *args, **config)


def drain(project, pool="threads", size=8, *, task="noop", count=BACKLOG, tenants=100, body=0, distance=0, **config):
    """``body`` is the size of an extra argument, in bytes."""
    # At a distance, so few tasks run that each of them has to be counted.
    count, every = scaled(count, 20 * MARK_EVERY), 1 if distance else MARK_EVERY
    if "broker_url" in config:
        # No snapshot has that broker's messages, so each round has to send its own.
        config["task_default_queue"] = f"bench{uuid.uuid4().hex}"
    snapshot = _filled(project, task, (count, tenants, every, body), **config)
    with fleet_of(project, snapshot, distance=distance, **config) as fleet:
        worker = start_worker(fleet, pool=pool, size=size, wait=False)
        measured = steady_state(worker, fleet.redis, fleet.history, count, every)
    if "broker_url" in config:
        with kombu.Connection(config["broker_url"]) as connection:
            connection.default_channel.queue_delete(config["task_default_queue"])
    return measured


def _start_peer(server, peer, *words):
    env = {"PEER": peer, "PEER_URL": server.url, "PEER_HISTORY": str(server.folder / "history")}
    return Process([sys.executable, "-m", *words], server.folder / "peer.log", env)


@functools.cache
def _filled_by_peer(peer, task, count):
    with scratch_redis() as server:
        sender = _start_peer(server, peer, PEERS, "send", task, count)
        assert sender.popen.wait() == 0, sender.log()
        return snapshot_of(server)


def drain_peer(peer, *command, task="noop", count=BACKLOG):
    """``command`` starts the peer's worker, as the words after ``python -m``."""
    count = scaled(count, 20 * MARK_EVERY)
    with scratch_redis(_filled_by_peer(peer, task, count)) as server:
        worker = _start_peer(server, peer, *command)
        try:
            return steady_state(worker, server, History(server.folder / "history"), count)
        finally:
            worker.kill()
