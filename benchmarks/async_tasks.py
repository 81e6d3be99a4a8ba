"""Tasks that each await 100 ms, drained by one process that runs 500 at once. That allows 5,000 a second at most."""

import sys

from tests.harness.history import History
from tests.harness.processes import Process, until

from .bench import MARK_EVERY, OURS, alternating, fleet_of, rate_of_marks, report, scratch_redis, send_all, start_worker
from .projects.awaiting import calls
from .throughput import drain

PROJECT = "benchmarks.projects.awaiting"
COUNT, SECONDS, AT_ONCE = 5000, 0.1, 500

PEER_WORKERS = {
    "taskiq": ["worker", f"{PROJECT}:broker", "--workers", 1, "--max-async-tasks", AT_ONCE, "--log-level", "WARNING"],
    "dramatiq": [PROJECT, "--processes", 1, "--threads", AT_ONCE],
}


def rate_once_drained(history):
    until(lambda: len(history("mark")) >= COUNT // MARK_EVERY, "the backlog to drain", 120, pause=0.2)
    return rate_of_marks(history("mark"))


def drain_ours():
    with fleet_of(PROJECT) as fleet:
        send_all(fleet.waits, calls(COUNT, SECONDS, MARK_EVERY))
        start_worker(fleet, pool="threads", size=AT_ONCE)
        return rate_once_drained(fleet.history)


def drain_peer(peer):
    with scratch_redis() as scratch:
        history = History(f"{scratch.folder}/history")
        env = {"PEER": peer, "PEER_URL": scratch.server.url, "PEER_HISTORY": str(history.path)}
        sender = Process([sys.executable, "-m", PROJECT, COUNT, SECONDS, MARK_EVERY], f"{scratch.folder}/send", env)
        assert sender.popen.wait() == 0, sender.log()
        worker = Process([sys.executable, "-m", peer, *PEER_WORKERS[peer]], f"{scratch.folder}/worker", env)
        try:
            return rate_once_drained(history)
        finally:
            worker.kill()


def async_tasks(rounds=3):
    contenders = [drain_ours, lambda: drain(OURS).rate, lambda: drain_peer("taskiq"), lambda: drain_peer("dramatiq")]
    ours, no_ops, taskiq, dramatiq = alternating(contenders, rounds)
    report("await 100 ms, threads -c 500", "tasks/s", ours, no_ops, "no-ops on threads -c 8")
    report("await 100 ms, beside Taskiq", "tasks/s", ours, taskiq, "Taskiq")
    report("await 100 ms, beside Dramatiq", "tasks/s", ours, dramatiq, "Dramatiq")
