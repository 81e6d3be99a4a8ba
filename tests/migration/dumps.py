"""Stores that format 1's real code left behind. ``python -m tests.migration.dumps`` writes those that are missing.

Never write a dump again: it stands for what users have.
"""

import json
import tempfile

from tests.conftest import TIERS, TestFleet
from tests.harness.processes import ROOT, until
from tests.harness.servers import RedisServer

from .release import Release, check_out

FOLDER, OLD = ROOT / "tests" / "formats", "{tenancy}:1:"
CONFIG = {
    "tenancy_tiers": {**TIERS, "metered": {"weight": 1, "enqueue_limit": "2/h"}},
    "tenancy_tier_resolver": "tests.project:tier_from_name",
    "tenancy_lease": 2,
    "limited": [{"rate": "10/h", "name": "tokens", "by": "user", "cost": "tokens"}],
    "limited_too": [{"limit": 1, "name": "one"}],
    "slots": {"cycle": "week", "every": 86_400, "items": 70},
}
LARGE = "x" * 70_000


def restore(client, name):
    """Also sets the store's clock back to the moment of the dump, however long ago that was."""
    for key, dumped in json.loads((FOLDER / f"{name}.json").read_text()).items():
        key = bytes.fromhex(key)
        # The first dump does not say when its keys expire.
        ttl, value = dumped if isinstance(dumped, list) else (3_600_000 * (b":done:" in key), dumped)
        client.restore(key, ttl, bytes.fromhex(value))
    client.hset(f"{OLD}meta", "offset", int(client.hget(f"{OLD}meta", "last")) - client.time()[0] * 1000)


def fill_redis_backlog(fleet, old):
    worker = old.worker(size=8)
    old("work.apply_async(['done'], task_id='done', tenant='pro-1').get(60)")
    old("scripted.apply_async(['fail'], task_id='failed', tenant='pro-1').get(60, propagate=False)")
    old("limited.delay(user='ann', tokens=7).get(60)")
    old("limited.apply_async(kwargs={'user': 'ann', 'tokens': 4}, task_id='too-much')")
    old("scripted.apply_async([['retry-after', 3600]], task_id='postponed', tenant='free-held')")
    old("scripted.apply_async([['retry', 3600]], task_id='retried', tenant='free-1')")
    old("listens.apply_async(['checkpoints', 'go-on'], task_id='running')")
    old("limited_too.apply_async([['gate', 'go-on']], task_id='has-slot')")
    old("limited_too.apply_async(task_id='wants-slot')")
    old("tenancy.pause('free-chord')")
    old(
        "members = [add.s(1).set(tenant='pro-1', task_id='member'), add.s(2).set(tenant='free-chord')]\n"
        "chord(members, add.s(10).set(task_id='chord-body')).apply_async()"
    )
    for task_id in ("member", "postponed", "retried"):
        fleet.wait("end", id=task_id)
    fleet.wait("page", page=3)
    fleet.wait("start", id="has-slot")
    until(lambda: old("tenancy.queue('celery').running") == 2)
    worker.kill()

    old("sweep.apply()")
    old("tenancy.pause_slots('sweep')")
    old("tenancy.set_tier('acme', 'enterprise')")
    old("tenancy.override('acme', concurrency=3, ttl=3600)")
    old("tenancy.drain('free-leaving')")
    old("tenancy.pause(task='other')")
    old("other.apply_async(task_id='task-paused')")
    old("tenancy.set_limit('tokens', '2/h', group='bob')")
    old("app.control.rate_limit('echo', '5/h')")
    old("ct.RateLimiter(client, '3/h', name='logins').acquire('ann', 3)")
    old("[work.apply_async(tenant='metered-1') for _ in range(2)]")
    old("tenancy.cancel('revoked-early')")

    old("tenancy.pause('pro-ordered')")
    old("[work.apply_async([n], tenant='pro-ordered') for n in range(60)]")
    old("tenancy.pause('free-ranked')")
    old("[work.apply_async([str(p)], tenant='free-ranked', priority=p) for p in (9, 5, None, 2)]")
    old("work.apply_async(task_id='scheduled', countdown=3600)")
    old("tenancy.pause('free-idle')")
    old("work.apply_async(task_id='expiring', tenant='free-idle', expires=1800)")
    old("s = work.s().set(task_id='stamped', tenant='free-idle')\ns.stamp(batch='b1')\ns.apply_async()")
    old(f"echo.apply_async(['x' * {len(LARGE)}], task_id='large')")
    # A revoke whose caller died before it stored the result.
    old("work.apply_async(task_id='owed', countdown=3600)")
    old("from celery_tenancy.store import removal\nremoval.revoke(tenancy._runtime.link, ['id:owed'])")


def fill_broker_backlog(_fleet, old):
    old("tenancy.pause('free-paused')")
    old("work.apply_async(['paused'], task_id='paused', tenant='free-paused')")
    old("[work.apply_async([n], tenant='pro-1') for n in range(5)]")
    old("work.apply_async(['cleared'], task_id='cleared', tenant='free-cleared')")
    old("tenancy.clear('free-cleared')")


def write(name, fill, **config):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as code:
        server = RedisServer(folder)
        fleet = TestFleet(folder, server, broker_url=server.url, result_backend=server.url, **CONFIG, **config)
        old = Release(check_out(code), fleet)
        try:
            fill(fleet, old)
            client = server.client
            keys = sorted(key for key in client.scan_iter() if b"pidbox" not in key and b"meta-failed" not in key)
            dumped = {key.hex(): [max(client.pttl(key), 0), client.dump(key).hex()] for key in keys}
            (FOLDER / f"{name}.json").write_text(json.dumps(dumped, separators=(",\n", ":")) + "\n")
        finally:
            old.kill()
            fleet.close()
            server.kill()


if __name__ == "__main__":
    for backlog, fill in {"redis": fill_redis_backlog, "broker": fill_broker_backlog}.items():
        if not (FOLDER / f"1-{backlog}-backlog.json").exists():
            write(f"1-{backlog}-backlog", fill, tenancy_backlog=backlog)
