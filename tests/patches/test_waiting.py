"""``get()`` on the result of a chain or chord."""

import gc

import pytest
from celery import chord

from celery_tenancy.patches import waiting
from tests.harness.processes import PATIENCE, until


@pytest.fixture
def sent_chord(make_fleet, monkeypatch):
    """No worker runs it, and only a message makes ``get()`` ask about its members."""
    monkeypatch.setattr(waiting, "ASK_SECONDS", 10 * PATIENCE)
    fleet = make_fleet()
    result = chord([fleet.echo.si(number) for number in range(50)], fleet.echo.si("end")).delay()
    # Celery 5.6 stops listening for a member when the send's own result object is freed.
    gc.collect()
    for member in result.parent.results:
        result.backend.result_consumer.consume_from(member.id)
    until(lambda: len(fleet.redis.client.pubsub_channels("celery-task-meta-*")) >= 50, "the subscriptions")
    return fleet, result


@pytest.mark.patch("AsyncBackendMixin.wait_for_pending")
def test_the_members_are_not_read_again_after_each_message(sent_chord):
    fleet, result = sent_chord
    members, heard, client = result.parent.results, [], fleet.redis.client
    result.backend.mark_as_started(members[0].id)

    def end_one_more(meta):
        if meta["task_id"] != result.id and meta["status"] != "PENDING":
            following = [*members, result][len(heard)]
            heard.append(meta)
            result.backend.mark_as_done(following.id, "end")

    client.config_resetstat()
    assert result.get(PATIENCE, on_message=end_one_more) == "end"
    assert len(heard) == 51
    assert client.info("commandstats")["cmdstat_get"]["calls"] < 4 * 50


@pytest.mark.parametrize("callback_ends_first", [False, True])
def test_a_members_error_is_raised_as_soon_as_it_is_heard(sent_chord, callback_ends_first):
    _, result = sent_chord
    members, backend = result.parent.results, result.backend
    backend.mark_as_started(members[0].id)

    def fail(meta):
        if meta["status"] == "STARTED":
            if callback_ends_first:
                # The member's message is then still unread when the wait ends.
                backend.mark_as_done(result.id, "end")
            backend.mark_as_failure(members[30].id, KeyError("planned"))

    with pytest.raises(KeyError, match="planned"):
        result.get(PATIENCE, on_message=fail)
