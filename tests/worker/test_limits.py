"""Limits and send guards, on real workers and either backlog."""

import math
import time

import pytest
from celery import chord, group

from celery_tenancy import BacklogFull, Draining, InvalidTask, RateLimitError, signals, tenant_context
from tests.harness.history import most_admitted, most_at_once
from tests.harness.processes import until


def test_celerys_rate_limit_holds_across_workers_as_they_join(any_fleet):
    fleet = any_fleet(other={"rate_limit": "10/s"})
    fleet.worker()
    early = group(fleet.other.s(number) for number in range(20)).delay()
    fleet.workers(2)
    # More than one worker's slots can run at this rate, however late the others joined.
    late = group(fleet.other.s(number, 0.6) for number in range(20, 45)).delay()
    assert early.get(60) + late.get(60) == list(range(45))
    starts = fleet.history("start")
    assert len({event.host for event in starts}) > 1
    assert most_admitted(starts, 1) <= 10
    assert len(starts) == 45
    fleet.assert_tidy()


def test_control_rate_limit_holds_for_all_workers(any_fleet):
    fleet = any_fleet(other={"rate_limit": "1/h"})
    fleet.wait_listening(*fleet.workers(2))
    results = [fleet.other.delay(number) for number in range(4)]
    fleet.wait("rate_limited", limit="task:other")
    assert len(fleet.settled()) == 1
    replies = fleet.app.control.rate_limit("other", "100/s", reply=True, limit=2, timeout=20)
    assert [list(reply.values()) for reply in replies] == [[{"ok": "new rate limit set successfully"}]] * 2
    assert [result.get(20) for result in results] == [0, 1, 2, 3]
    assert [(info.declared, info.override) for info in fleet.tenancy.limits() if info.override] == [("1/h", "100/s")]


def test_groups_have_a_budget_each_and_the_signal_names_the_one_that_waits(any_fleet):
    fleet = any_fleet(limited=[{"rate": "2/h", "by": ["tenant", "user"], "name": "per-user"}])
    fleet.worker()
    for tenant, user in [("a", 1)] * 3 + [("a", 2), ("b", 1)]:
        fleet.limited.apply_async(kwargs={"user": user}, tenant=tenant)
    assert sorted((event.tenant, event.user) for event in fleet.settled()) == [("a", 1), ("a", 1), ("a", 2), ("b", 1)]
    held = fleet.wait("rate_limited")[0]
    assert (held.tenant, held.limit, held.group) == ("a", "per-user", '["a", "1"]')
    assert held.countdown > 0


def test_a_concurrency_limit_is_shared_between_tasks_and_workers(any_fleet):
    limit = [{"limit": 2, "name": "exports"}]
    fleet = any_fleet(limited=limit, limited_too=limit)
    fleet.workers(2)
    result = group(task.s(["gate", "go"]) for task in [fleet.limited, fleet.limited_too] * 6).delay()
    assert len(fleet.settled(running=2)) == 2
    fleet.open("go")
    result.get(60)
    assert most_at_once(fleet.history()) == 2
    fleet.assert_tidy()


def test_with_cap_1_tasks_that_keep_arriving_start_in_the_order_sent(make_fleet):
    fleet = make_fleet(tenancy_tiers={"free": {"concurrency": 1, "rate_limit": "10/s"}})
    fleet.workers(2)
    for number in range(25):
        (fleet.work, fleet.other)[number % 2].apply_async([number], tenant="acme")
        fleet.wait("start", number // 3)
    assert [event.label for event in fleet.wait("start", 25)] == list(range(25))
    assert most_admitted(fleet.history("start"), 1) <= 10
    assert most_at_once(fleet.history()) == 1


def test_retry_after_holds_the_group_everywhere_and_a_shorter_wait_does_not_cut_it(any_fleet):
    fleet = any_fleet(limited=[{"rate": "1000/s", "by": "user", "name": "api"}])
    fleet.workers(2)
    short = fleet.limited.delay(["gate", "go", "then retry-after", 0.01, "api"], user="ann", label="short")
    fleet.wait("start")
    long = fleet.limited.delay(["retry-after", 3600, "api"], user="ann", label="long")
    fleet.wait_status(long, reason="retry-after")
    fleet.open("go")
    fleet.wait("end", label="short")
    until(lambda: fleet.status(short).state != "RUNNING")
    later = fleet.limited.delay(user="ann", label="later")
    assert fleet.limited.delay(user="bob", label="bob").get(20) == "bob"
    assert [event.label for event in fleet.settled()] == ["short", "long", "bob"]
    assert fleet.status(later).reason == "retry-after"
    if not fleet.in_broker:  # there it counts down to the message's next return
        assert fleet.status(later).countdown > 3000


def test_a_group_goes_on_when_its_retry_after_ends(any_fleet):
    fleet = any_fleet(limited=[{"rate": "1000/s", "name": "api"}])
    fleet.worker(size=1)
    results = [fleet.limited.delay(["retry-after", 1, "api"], label="first")]
    refused = fleet.wait("start")[0]
    results.append(fleet.limited.delay(label="second"))
    assert [result.get(20) for result in results] == ["first", "second"]
    assert [event.admitted >= refused.admitted + 1 for event in fleet.history("start")] == [False, True, True]


def test_waiting_spends_no_retry_and_reports_no_error(any_fleet):
    fleet = any_fleet()
    worker = fleet.worker()
    steps = [["retry-after", 0.01]] * 20 + ["fail"]
    result = fleet.autoretrying.apply_async(steps, {"label": "done"}, link_error=fleet.errback.s(), tenant="acme")
    assert result.get(60) == "done"
    assert [event.retries for event in fleet.history("start")] == [0] * 21 + [1]
    assert not fleet.history("errback")
    assert "ERROR" not in worker.log()
    fleet.assert_tidy()


def test_retry_after_without_a_limit_holds_only_that_task_for_that_tenant(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    fleet.wait_status(fleet.scripted.apply_async([["retry-after", 600]], tenant="a"), reason="retry-after")
    held = fleet.scripted.apply_async(tenant="a")
    assert fleet.scripted.apply_async(kwargs={"label": "b"}, tenant="b").get(20) == "b"
    assert fleet.work.apply_async(["a"], tenant="a").get(20) == "a"
    assert fleet.status(held).reason == "retry-after"
    assert held.id not in [event.id for event in fleet.settled()]


def test_a_limit_deployed_later_reaches_the_backlog(any_fleet):
    fleet = any_fleet()
    for user in "aabb":
        fleet.limited.delay(user=user)
    fleet.worker(limited=[{"rate": "1/h", "by": "user"}])
    fleet.wait("rate_limited", 2)
    assert sorted(event.user for event in fleet.settled()) == ["a", "b"]


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({}, "group is missing"),
        ({"user": {"secret": 1}}, "not dict"),
        ({"user": 1, "tokens": -1}, "negative"),
        ({"user": 1, "tokens": math.nan}, "NaN"),
        ({"user": 1, "tokens": 101}, "101 can never fit in 100/m"),
    ],
)
def test_a_bad_group_or_cost_fails_at_the_send(make_fleet, kwargs, cause):
    fleet = make_fleet(limited=[{"rate": "100/m", "by": "user", "cost": "tokens"}])
    with pytest.raises(InvalidTask, match=cause) as caught:
        fleet.limited.delay(**kwargs)
    assert "secret" not in str(caught.value)


def waiting(fleet):
    return sum(queue.waiting + queue.scheduled for queue in fleet.tenancy.queues())


def test_the_enqueue_limit(any_fleet):
    fleet, heard = any_fleet(tenancy_tiers={"free": {"enqueue_limit": "3/m"}}), []

    def listener(tenant, exception, **_):
        heard.append((tenant, exception))

    signals.enqueue_refused.connect(listener)
    for _ in range(3):
        fleet.keyed.delay("acme")
    with pytest.raises(RateLimitError) as caught:
        fleet.keyed.delay("acme")
    assert (caught.value.tenant, 0 < caught.value.retry_after <= 60) == ("acme", True)
    assert heard == [("acme", caught.value)]
    fleet.keyed.delay("another")
    assert waiting(fleet) == 4


def test_a_group_or_chord_is_accepted_or_refused_whole(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"max_backlog": 250, "enqueue_limit": "300/m"}})
    with tenant_context("acme"):
        with pytest.raises(BacklogFull):
            group(fleet.plain.s("lost"), *(fleet.work.s() for _ in range(251))).delay()
        with pytest.raises(BacklogFull):
            chord((fleet.work.s() for _ in range(251)), fleet.work.s()).delay()
        assert waiting(fleet) == 0
        group(fleet.work.s() for _ in range(250)).delay()
    with pytest.raises(BacklogFull):
        group(fleet.keyed.s(name) for name in [*range(500), "acme"]).delay()
    assert waiting(fleet) == 250
    fleet.worker()
    assert fleet.plain.delay("sent").get(20) == "sent"
    assert not fleet.history("start", label="lost")


def test_accepted_work_is_never_refused_later(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"enqueue_limit": "2/h", "max_backlog": 2}})
    with tenant_context("acme"):
        chained = (fleet.scripted.s("retry", label=1) | fleet.add.s(1)).delay()
        fleet.parent.delay(5)
    fleet.tenancy.drain("acme")
    with pytest.raises(Draining, match="tenant 'acme' is draining"):
        fleet.keyed.delay("acme")
    fleet.worker()
    assert chained.get(20) == 2
    fleet.wait("end", 5, label="child")


def test_a_slow_generator_is_sent_as_it_comes(make_fleet):
    fleet = make_fleet()

    def members():
        for number in range(8):
            if number == 3:
                time.sleep(0.6)  # the slowness is what is tested
            if number == 7:
                until(lambda: waiting(fleet), "the first members", timeout=1)
            yield fleet.work.s(number)

    group(members()).delay()
    assert waiting(fleet) == 8
