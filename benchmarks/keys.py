"""Unique, debounced and ordered tasks. ``scale`` shrinks a run, to try it out."""

import multiprocessing
import random
import time
import uuid
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import pairwise

from tests.harness.processes import until

from .bench import MARK_EVERY, alternating, fleet_of, per_call, rate_of_marks, report, send_all, start_worker

KEYED, SINGLETON = "benchmarks.projects.keyed", "benchmarks.projects.singleton"


def processes(count):
    """Spawned, so that the peer runs on a Celery that the package has not patched."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def tenancy_of(fleet):
    return import_module("celery_tenancy").Tenancy(fleet.app)


def has_work(tenancy):
    return any(each.waiting or each.scheduled or each.running for each in tenancy.queues())


def drain(fleet):
    tenancy = tenancy_of(fleet)
    until(lambda: not has_work(tenancy), "all tasks to end", 600, pause=0.2)


def send_one_key(config, count):
    """Returns when each send that was no duplicate had returned, by its id, and when the last send began."""
    sync, accepted = import_module(KEYED).make_app(config).tasks["sync"], {}
    for _ in range(count):
        began, result = time.time(), sync.delay("acme")
        if not result.duplicate:
            accepted[result.id] = time.time()
    return accepted, began


def one_key(scale):
    with fleet_of(KEYED) as fleet, processes(8) as senders:
        start_worker(fleet, pool="prefork")
        replies = list(senders.map(send_one_key, [fleet.config] * 8, [round(1250 * scale)] * 8))
        drain(fleet)
        accepted = {task_id: at for each, _ in replies for task_id, at in each.items()}
        runs = sorted(fleet.history("ran"), key=lambda run: run.admitted)
        assert sorted(accepted) == sorted(run.id for run in runs)
        # Redis's times are rounded down to the millisecond.
        waiting = sum(accepted[later.id] < run.admitted for run, later in pairwise(runs))
        running = sum(later.admitted + 0.001 < run.at for run, later in pairwise(runs))
        report(f"{10_000 * scale:,.0f} sends of one key from 8 processes", "runs", len(runs))
        report("two waiting", "times", waiting)
        report("two running", "times", running)
        last_send = max(began for _, began in replies)
        report("runs that started after the last send", "runs", sum(run.admitted + 0.001 > last_send for run in runs))


def ends():
    with fleet_of(KEYED) as fleet:
        start_worker(fleet, pool="prefork", size=1)
        tenancy, stuck = tenancy_of(fleet), 0
        for end, options, act in [
            ("revoke", {"countdown": 60}, lambda result: result.revoke()),
            ("clear", {"countdown": 60}, lambda _: tenancy.clear(tenant="clear")),
            ("expiry", {"countdown": 60, "expires": 0.1}, None),
            ("hard time limit", {"time_limit": 0.2}, None),
            ("last delivery", {}, None),
        ]:
            result = fleet.doomed.apply_async((end,), **options)
            if act:
                act(result)
            until(lambda result=result: tenancy.status(result.id).state in ("CANCELLED", "FAILED"), end)
            again = fleet.doomed.apply_async((end,), countdown=600)
            stuck += again.duplicate or tenancy.status(again.id).reason != "countdown"
        report("keys stuck after five kinds of end", "keys", stuck)


def send_rate(project, config, keys, count):
    with import_module(project).make_app(config) as app:
        sync, tenant = app.tasks["sync"], uuid.uuid4().hex
        sync.delay(tenant)
        return 1 / per_call(lambda number: sync.delay(tenant, number % keys), count)


def unique(scale=1):
    one_key(scale)
    ends()
    count = round(1500 * scale)
    with fleet_of(KEYED) as fleet, processes(1) as ours, processes(1) as peer:
        for case, *how in [
            ("new keys", fleet.config, count),
            ("duplicates", fleet.config, 1),
            ("duplicates, with a result backend", {**fleet.config, "result_backend": fleet.redis.url}, 1),
        ]:
            contenders = [
                lambda each=each, call=(project, *how, count): each.submit(send_rate, *call).result()
                for each, project in ((ours, KEYED), (peer, SINGLETON))
            ]
            report(f"delay(), {case}", "sends/s", *alternating(contenders, 3), "celery-singleton")


def debounce(scale=1):
    max_wait = import_module(KEYED).MAX_WAIT
    with fleet_of(KEYED) as fleet:
        start_worker(fleet, pool="prefork", size=1)
        fleet.reindex.delay("warm-up", -1)
        fleet.wait("ran")
        sent, began = [], time.time()
        while time.time() < began + (max(8 * scale, 3) + 0.5) * max_wait:
            fleet.reindex.delay("acme", len(sent))
            sent.append(time.time())
        drain(fleet)
        *runs, last = fleet.history("ran")[1:]
        gaps = [later - earlier for earlier, later in pairwise([began, *(run.at for run in runs)])]
        report(f"furthest from max_wait, of {len(runs)} runs", "ms", 1000 * max(abs(gap - max_wait) for gap in gaps))
        stale = sum(sent[run.version + 1] < run.admitted for run in runs) + (last.version != len(sent) - 1)
        report("runs without the newest arguments", "runs", stale)


def disorder(events, killed, length):
    """How many keys were out of order or unfinished, and how many starts overlapped a run on a live worker."""
    done, running, wrong, overlaps = defaultdict(lambda: -1), {}, set(), 0
    latest = defaultdict(int)
    for event in events:
        key = event.key
        if event.kind == "start":
            overlaps += key in running and killed.get(running[key], event.at) >= event.at
            if not latest[key] <= event.number <= done[key] + 1:
                wrong.add(key)
            running[key], latest[key] = event.pid, event.number
        else:
            running.pop(key, None)
            done[key] = event.number if event.is_done else done[key]
    return len(wrong | {key for key in latest if done[key] != length - 1}), overlaps


def under_kills(keys, length):
    dice, killed = random.Random(1), {}
    with fleet_of(KEYED, tenancy_lease=3) as fleet:
        send_all(
            fleet.event,
            ((f"t{key % 100}", key, n, dice.random() < 0.1) for n in range(length) for key in range(keys)),
        )
        tenancy, workers = tenancy_of(fleet), fleet.workers(3, level="ERROR")
        while has_work(tenancy):
            time.sleep(dice.uniform(0.2, 1) * min(keys / 125, 8))
            victim = workers.pop(dice.randrange(3))
            killed[victim.pid] = time.time()
            victim.kill()
            workers.append(fleet.worker(level="ERROR"))
        events = [each for each in fleet.history() if each.kind in ("start", "end")]
        assert len({each.key for each in events}) == keys
        wrong, overlaps = disorder(events, killed, length)
        report(f"{keys:,} keys of {length} tasks, {len(killed)} workers killed: out of order", "keys", wrong)
        report("overlapping", "runs", overlaps)


def drain_rate(name, keys, length):
    with fleet_of(KEYED) as fleet:
        calls = ((f"t{n % keys % 100}", n % keys, n % MARK_EVERY == 0) for n in range(keys * length))
        send_all(fleet.app.tasks[name], calls)
        start_worker(fleet, pool="prefork")
        return rate_of_marks(fleet.wait("mark", keys * length // MARK_EVERY, timeout=600))


def ordered(scale=1):
    under_kills(round(1000 * scale), 100)
    rates = [drain_rate(name, max(round(1000 * scale), 100), 20) for name in ("ordered", "unordered")]
    report("throughput without faults", "tasks/s", *rates, "unordered")
