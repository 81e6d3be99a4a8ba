"""Unique, debounced and ordered tasks."""

import random
import time
import uuid
from collections import defaultdict
from functools import partial
from importlib import import_module
from itertools import pairwise

from tests.harness.processes import until

from .draining import steady_state
from .fleets import KEYED, fleet_of, send_all, start_worker
from .measuring import THIS, compare, per_call, processes, report, scaled, wanted
from .projects.loads import MARK_EVERY
from .throughput import RATE

SINGLETON = "benchmarks.projects.singleton"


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


def one_key():
    count = scaled(1250)
    with fleet_of(KEYED) as fleet, processes(8) as senders:
        start_worker(fleet, pool="prefork")
        replies = list(senders.map(send_one_key, [fleet.config] * 8, [count] * 8))
        drain(fleet)
        accepted = {task_id: at for each, _ in replies for task_id, at in each.items()}
        runs = sorted(fleet.history("ran"), key=lambda run: run.admitted)
        assert sorted(accepted) == sorted(run.id for run in runs)
        # Redis's times are rounded down to the millisecond.
        waiting = sum(accepted[later.id] < run.admitted for run, later in pairwise(runs))
        running = sum(later.admitted + 0.001 < run.at for run, later in pairwise(runs))
        report(f"{8 * count:,} sends of one key from 8 processes", "runs", len(runs))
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


def unique():
    """That a unique key holds, and its sends beside celery-singleton."""
    if wanted("one key"):
        one_key()
    if wanted("stuck keys"):
        ends()
    count = scaled(1500)
    with fleet_of(KEYED) as fleet, processes(1) as ours, processes(1) as peer:
        for case, *how in [
            ("new keys", fleet.config, count),
            ("duplicates", fleet.config, 1),
            ("duplicates, with a result backend", {**fleet.config, "result_backend": fleet.redis.url}, 1),
        ]:
            sides = {
                side: lambda each=each, call=(project, *how, count): each.submit(send_rate, *call).result()
                for side, each, project in ((THIS, ours, KEYED), ("celery-singleton", peer, SINGLETON))
            }
            compare(f"delay(), {case}", "tasks/s", sides)


def debounce():
    """How closely a key that is sent to without pause runs at each max_wait."""
    max_wait = import_module(KEYED).MAX_WAIT
    with fleet_of(KEYED) as fleet:
        start_worker(fleet, pool="prefork", size=1)
        fleet.reindex.delay("warm-up", -1)
        fleet.wait("ran")
        sent, began = [], time.time()
        while time.time() < began + (scaled(8, 3) + 0.5) * max_wait:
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
        worker = start_worker(fleet, pool="prefork", wait=False)
        return steady_state(worker, fleet.redis, fleet.history, keys * length)


def ordered():
    """That order holds while workers are killed, and what order costs."""
    if wanted("under kills"):
        under_kills(scaled(1000), 100)
    sides = {name: partial(drain_rate, name, scaled(1000, 100), 10) for name in ("ordered", "unordered")}
    compare("throughput without faults", RATE, sides)
