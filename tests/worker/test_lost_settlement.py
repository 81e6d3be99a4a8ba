"""A task's end that Redis does not hear of, or forgets, as in a failover to a replica that lagged."""

from tests.harness.processes import PATIENCE
from tests.harness.servers import RedisServer


def test_a_task_whose_end_redis_forgot_is_given_back_and_frees_its_slot(make_fleet, cleanup, tmp_path):
    store = cleanup(RedisServer(tmp_path))
    fleet = make_fleet(tenancy_redis_url=store.url, tenancy_lease=5, tenancy_tiers={"free": {"concurrency": 1}})
    worker = fleet.worker()
    forgotten = fleet.work.apply_async(["forgotten"], {"gate": "go"}, tenant="acme")
    fleet.wait("start")
    store.client.save()
    fleet.open("go")
    fleet.wait_status(forgotten, "COMPLETED")
    store.crash()
    store.start()
    fleet.work.apply_async(["next"], tenant="acme")
    fleet.wait("end", label="next")
    assert fleet.labels() == ["forgotten", "forgotten", "next"]
    assert worker.alive
    fleet.assert_tidy()


def test_a_task_that_ends_while_redis_is_away_does_not_run_again(make_fleet, cleanup, tmp_path):
    store = cleanup(RedisServer(tmp_path))
    fleet = make_fleet(tenancy_redis_url=store.url, tenancy_lease=5)
    fleet.worker()
    result = fleet.work.delay("once", gate="go")
    fleet.wait("start")
    store.client.save()
    store.crash()
    fleet.open("go")
    result.get(PATIENCE)
    # By the end of another task, the worker has tried to tell Redis of this one.
    fleet.plain.delay("ordinary").get(PATIENCE)
    store.start()
    fleet.wait_status(result, "COMPLETED")
    assert fleet.labels() == ["once", "ordinary"]
