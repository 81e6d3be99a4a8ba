"""The solo pool runs a task on the loop, which reads nothing from a Redis broker meanwhile."""

import pytest

from tests.harness.processes import PATIENCE, until

pytestmark = pytest.mark.parametrize("backlog", ["redis", "broker"], indirect=True)


@pytest.fixture
def busy(any_fleet):
    """A worker in mid-task, whose request for the next message does not time out."""
    fleet = any_fleet(task_acks_late=True, broker_transport_options={"polling_interval": 2 * PATIENCE})
    worker = fleet.worker(pool="solo")
    fleet.work.delay(gate="go")
    fleet.wait("start")
    return fleet, worker


def is_unacknowledged(fleet, result):
    return any(result.id.encode() in message for message in fleet.redis.client.hvals("unacked"))


def test_a_message_that_comes_meanwhile_would_outlive_a_death_and_runs_once(busy):
    fleet, _ = busy
    result = fleet.plain.delay("next")
    until(lambda: is_unacknowledged(fleet, result), "the message to be safe in Redis")
    fleet.open("go")
    assert result.get(PATIENCE) == "next"
    assert fleet.plain.delay("last").get(PATIENCE) == "last"
    until(lambda: not is_unacknowledged(fleet, result), "its acknowledgement")
    assert fleet.labels("start") == [None, "next", "last"]


def test_a_connection_that_breaks_meanwhile_is_made_again(busy):
    fleet, worker = busy
    client = fleet.redis.client
    for each in client.client_list():
        if each["cmd"] == "brpop":
            client.client_kill_filter(_id=each["id"])
    result = fleet.plain.delay("next")
    fleet.open("go")
    assert result.get(PATIENCE) == "next"
    assert worker.alive
