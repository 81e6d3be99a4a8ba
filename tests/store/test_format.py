"""What a release stored in Redis must open in every later one.

``python -m tests.test_format`` writes the dump of a new format version. Never write an old one again.
"""

import json
import tempfile

from celery_tenancy.store.keys import FORMAT_VERSION
from celery_tenancy.store.messages import Envelope
from celery_tenancy.store.work import Grant, save_checkpoint
from tests.conftest import TIERS, TestFleet
from tests.harness.processes import ROOT
from tests.harness.servers import RedisServer
from tests.harness.simulation import ScriptWorker

CONFIG = {
    "tenancy_tiers": TIERS,
    "limited": [{"rate": "1/h", "name": "slow", "by": "user"}],
    "slots": {"cycle": "week", "every": 86_400, "items": 70},
}


def dump_path(version):
    return ROOT / "tests" / "formats" / f"{version}.json"


def test_format_1_opens_whole(make_fleet):
    fleet = make_fleet(**CONFIG)
    client, tenancy = fleet.redis.client, fleet.tenancy
    for key, dumped in json.loads(dump_path(1).read_text()).items():
        # A dump does not say when its key expires.
        name = bytes.fromhex(key)
        client.restore(name, 3_600_000 * (b":done:" in name or b":receipt:" in name), bytes.fromhex(dumped))
    # Back to the moment of the dump, however long ago that was.
    client.hset("{tenancy}:1:meta", "offset", -(10**12))

    assert (tenancy.tenant("acme").tier, tenancy.tenant("acme").overrides) == ("pro", {"concurrency": 3})
    assert [(each.index, each.processed > 0) for each in tenancy.slots()] == [(1, True)]
    fleet.worker()
    assert fleet.app.AsyncResult("chained").get(20) == 3
    assert fleet.wait("start", id="interrupted")[0].checkpoint == "page 7"
    reasons = [tenancy.status(task_id).reason for task_id in ("paused", "scheduled", "held")]
    assert reasons == ["paused", "countdown", "rate-limit"]
    tenancy.resume("sleepy")
    tenancy.set_limit("slow", "10/s")
    assert [fleet.app.AsyncResult(task_id).get(20) for task_id in ("paused", "held")] == [["sleepy", "free"], "held"]


def fill(fleet):
    fleet.tenancy.set_tier("acme", "pro")
    fleet.tenancy.override("acme", concurrency=3)
    fleet.tenancy.pause("sleepy")
    fleet.sweep.apply()
    fleet.scripted.apply_async(task_id="interrupted", tenant="acme")
    fleet.limited.delay(user="ann")
    fleet.limited.apply_async(kwargs={"user": "ann", "label": "held"}, task_id="held")
    worker = ScriptWorker(fleet.app)
    claims = {claim.task: claim for claim in worker.claim(5)}
    interrupted = claims["scripted"]
    checkpoint = Envelope({"owner": ["scripted", 0]}, {}, "application/json", "utf-8", '"page 7"').pack()
    save_checkpoint(
        worker.store, Grant(*(getattr(interrupted, name) for name in Grant._fields)), checkpoint, insist=False
    )
    worker.settle(claims["limited"])
    worker.renew(lease=0)
    (fleet.add.s(1) | fleet.add.s(2).set(task_id="chained")).apply_async(tenant="acme")
    fleet.keyed.apply_async(["sleepy"], task_id="paused")
    fleet.work.apply_async(task_id="scheduled", countdown=3600)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder)
        fill(TestFleet(folder, server, broker_url=server.url, **CONFIG))
        keys = {key.hex(): server.client.dump(key).hex() for key in sorted(server.client.keys("{tenancy}*"))}
        with dump_path(FORMAT_VERSION).open("x") as file:
            json.dump(keys, file, indent=0)
        server.kill()
