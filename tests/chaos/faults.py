"""The faults. Each notes exactly whom it struck and when, since the checker excuses nothing else."""

import contextlib
import os
import random
import shutil
import signal
import time

import psutil
from celery import chord

from tests.harness.processes import until

from .limits import CHILD_RECOVERY, LEASE, NAMED
from .load import UNLIMITED
from .setups import KEY

#: For each fault's name, its function and the set-ups that it fits.
FAULTS = {}
ANY = ("single", "sentinel", "broker", "cluster")
REDIS_BACKLOG = ("single", "sentinel", "cluster")
ONE_SERVER = ("single", "broker")
REPLICATED = ("sentinel", "cluster")

#: A dead worker's tasks and slots are promised back within this time.
RECOVERY = 2 * LEASE


def fault(*setups):
    """A fault returns for how many seconds after its end work may still stand still, or None if it never may."""

    def register(function):
        FAULTS[function.__name__] = (function, setups)
        return function

    return register


# Workers


@fault(*ANY)
def kill_child(run):
    worker, attempt = run.busy_worker("prefork")
    began = run.observer.look()
    with contextlib.suppress(ProcessLookupError):
        os.kill(attempt.pid, signal.SIGKILL)
    run.note("killed", worker=worker.hostname, child=attempt.pid, began=began, poison=False)
    # If it had gone on to another task, the history may not say which.
    return CHILD_RECOVERY if run.history("end", attempt=attempt.attempt) else None


@contextlib.contextmanager
def _killing(run, worker):
    run.setup.before_kill(run.fleet, worker)
    began = run.observer.look()
    yield
    killed_at = time.time()
    run.note("killed", worker=worker.hostname, child=None, began=began, poison=False)
    replacement = run.replace(worker, wait=False)
    run.note("redelivered", ids=run.setup.lost_messages(run.fleet.app, killed_at))
    run.fleet.wait_ready(replacement)


@fault(*ANY)
def kill_worker(run):
    worker, _ = run.busy_worker()
    with _killing(run, worker):
        worker.kill()
    return RECOVERY


@fault(*ANY)
def kill_group(run):
    """As supervisord's ``killasgroup`` does. The subprocess of a task has to die too."""
    worker, since = run.workers["prefork"], time.time()

    def spawned():
        run.sender.send(UNLIMITED[0], {"deed": "run_subprocess"})
        time.sleep(0.5)
        return [each for each in run.history("subprocess", worker=worker.hostname) if each.at > since]

    until(spawned, "a subprocess on the prefork worker", timeout=60)
    with _killing(run, worker):
        family = worker.children()
        os.killpg(worker.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            until(lambda: not any(map(_lives, family)), timeout=5)
        for process in filter(_lives, family):
            run.note("complaint", about="orphan", text=f"{process.cmdline()[-1]!r} outlived {worker.hostname}")
            process.kill()
        worker.kill()
    return RECOVERY


def _lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@fault(*ANY)
def freeze_worker(run):
    worker, _ = run.busy_worker()
    began = run.observer.look()
    worker.signal(signal.SIGSTOP, family=True)
    time.sleep(1.5 * LEASE)
    worker.signal(signal.SIGCONT, family=True)
    run.note("paused", worker=worker.hostname, began=began, until=time.time())
    return LEASE


@fault(*ANY)
def sigterm(run):
    worker, _ = run.busy_worker()
    run.terminate(worker)
    run.replace(worker)
    run.wait_for_exit(worker)
    return 0


@fault("single")
def sigterm_in_outage(run):
    """The worker's task succeeds while Redis is away, and must not run again."""
    worker, _ = run.busy_worker(part={"seconds": 1})
    # Only the store is away, so that the task can store its result.
    run.setup.proxy.refuse()
    run.terminate(worker)
    with contextlib.suppress(TimeoutError):
        until(lambda: not worker.alive, timeout=4 * LEASE)
    run.setup.proxy.admit()
    run.replace(worker)
    run.wait_for_exit(worker)
    return RECOVERY


# Tasks


@fault(*REDIS_BACKLOG)
def poison(run):
    """A task kills its whole worker, beside other tenants' tasks. They have a queue and a worker to themselves."""
    pool, send = run.dice.choice(list(run.workers)), run.sender.send
    sent = [send(tenant, {"seconds": 1}, queue="risky") for tenant in UNLIMITED]
    sent.append(send("pro-poison", {"seconds": 0.3, "deed": "kill_own_worker"}, fate="fails", queue="risky"))

    def are_over():
        statuses = [run.tenancy.status(task_id) for _, task_id in sent]
        return all(status is None or status.state in ("COMPLETED", "FAILED") for status in statuses)

    for _ in range(8):
        worker = run.start_worker(pool, "-Q", "risky", wait=False)
        until(lambda worker=worker: not worker.alive or are_over(), "the poison to act", timeout=90, pause=0.1)
        if worker.alive:
            until(lambda: all(run.result(task_id)["status"] != "PENDING" for _, task_id in sent), "their results")
            run.fleet.wait_ready(worker)
            run.terminate(worker)
            run.wait_for_exit(worker)
            break
    return RECOVERY


@fault(*ANY)
def bad_header(run):
    """A message that cannot be unpacked is refused, or fails alone."""
    run.sender.send("pro-2", {}, fate="fails", headers={"odd": {(1, 2): 3}})


@fault(*REDIS_BACKLOG)
def reuse_id(run):
    """A task is sent under the id of one that is running, and must not take over its checkpoint."""
    _, attempt = run.busy_worker(part={"pages": 15})
    time.sleep(0.4)
    task_id = run.history("send", family=attempt.family)[0].steps[0]["id"]
    family, _ = run.sender.send(UNLIMITED[0], {"pages": 15}, task_id=task_id)
    until(lambda: run.history("start", family=family), "the second task", pause=0.05)


# Redis


@fault(*ONE_SERVER)
def restart_redis(run):
    run.setup.store.crash()
    time.sleep(1.2 * LEASE)
    run.setup.store.start()
    return LEASE


@fault("single")
def empty_redis(run):
    """Redis comes back with nothing, while a task that checkpoints is running."""
    store = run.setup.store
    run.busy_worker(part={"pages": 30})
    store.crash()
    run.note("lost writes", began=0, until=time.time(), results=True)
    shutil.rmtree(store.cwd / "appendonlydir")
    store.start()
    return RECOVERY


@fault(*REPLICATED)
def fail_over(run):
    """A planned switch, which loses no write."""
    run.setup.fail_over()
    return LEASE


@fault(*REPLICATED)
def unplanned_failover(run):
    """The primary goes on taking writes that its replica never gets, and then dies."""
    setup, old = run.setup, run.setup.store
    setup.wait_for_replica()
    run.busy_worker()
    run.observer.look()
    kept = setup.cut_off_replica()
    time.sleep(0.3)
    old.crash()
    run.note("lost writes", began=kept, until=time.time(), results=setup.holds_results)
    setup.wait_for_replacement()
    setup.rejoin(old)
    return RECOVERY


@fault(*REPLICATED)
def frozen_primary(run):
    """Workers may hang on it for as long as it is frozen, but a fresh one must get their work and their slots."""
    setup, old = run.setup, run.setup.store
    setup.wait_for_replica()
    _, attempt = run.busy_worker("prefork", {"task": "edit", "seconds": 4})
    began = run.observer.look()
    kept = setup.replicate()
    old.signal(signal.SIGSTOP)
    until(lambda: psutil.Process(old.pid).status() == psutil.STATUS_STOPPED, "Redis to stop")
    run.note("lost writes", began=kept, until=time.time(), results=setup.holds_results)
    setup.wait_for_replacement()
    hung, fresh = list(run.workers.values()), run.start_worker("threads")
    run.note("disturbed", began=began, until=time.time() + RECOVERY)
    # It needs the slot that a hung worker held. The usual sender may hang too.
    user = run.history("send", family=attempt.family)[0].steps[0]["user"]
    run.sender.through(run.fleet.make_app()).send(UNLIMITED[1], {"task": "edit", "user": user})
    time.sleep(RECOVERY + 2 * LEASE)
    thawed = time.time()
    setup.rejoin(old)
    for worker in hung:
        run.note("hung", worker=worker.hostname, began=began, until=time.time())
    run.terminate(fresh)
    run.wait_for_exit(fresh)
    run.note("disturbed", began=thawed, until=time.time() + RECOVERY)


@fault("cluster")
def move_slot(run):
    with run.setup.migrating() as move:
        for _ in range(10):
            move(20)
            time.sleep(0.1)
    return LEASE


@fault(*ANY)
def drop_connections(run):
    for kind in ("normal", "pubsub"):
        run.setup.store.client.client_kill_filter(_type=kind)
    return 1


def _lose_replies(run, share, seconds):
    dice = random.Random(run.dice.random())
    run.setup.proxy.loses = lambda request: b"EVAL" in request and dice.random() < share
    time.sleep(seconds)
    run.setup.proxy.loses = lambda request: False
    return 1


@fault(*ONE_SERVER)
def lose_replies(run):
    return _lose_replies(run, 0.1, 1.5)


@fault(*ONE_SERVER)
def lose_all_replies(run):
    """For longer than a worker holds a message of the broker backlog."""
    return _lose_replies(run, 1, 3)


@fault(*ANY)
def flush_scripts(run):
    run.setup.store.client.script_flush()


@contextlib.contextmanager
def _short_of_memory(run, room=None, policy="noeviction"):
    client, began = run.setup.store.client, run.observer.look()
    client.config_set("maxmemory-policy", policy)
    client.config_set("maxmemory", client.info("memory")["used_memory"] + room if room else 1)
    try:
        yield client
    finally:
        client.config_set("maxmemory", 0)
        client.config_set("maxmemory-policy", "noeviction")
        if run.setup.holds_results:
            run.note("full", began=began, until=time.time())


@fault(*ANY)
def fill(run):
    with _short_of_memory(run):
        time.sleep(1)
    return 1


@fault("single")
def huge_chord(run):
    """A chord that does not fit is refused whole."""
    with _short_of_memory(run, room=5 * 2**20):
        members = [{} for _ in range(100)]
        run.sender.send(UNLIMITED[0], *members, {}, shape=chord, fate="refused", headers={"padding": "x" * 200_000})
    return 1


@fault(*ANY)
def evict(run):
    """Another program's keys fill Redis under ``volatile-lru``, and push out every older key that expires."""
    # So that the hourly limit is full, and nothing waits for it.
    for sent in run.load.invoices:
        run.sender.revoke(*sent)
    with _short_of_memory(run, room=8 * 2**20, policy="volatile-lru") as client:
        keys = [f"{KEY}-cache:{number}" for number in range(600)]
        for key in keys:
            client.set(key, b"x" * 100_000, ex=600)
            time.sleep(0.004)
        client.delete(*keys)
    run.load.burst(NAMED["hourly"])
    return 1
