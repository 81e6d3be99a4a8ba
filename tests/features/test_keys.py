from types import SimpleNamespace

import pytest
from celery import chain, chord, group

from celery_tenancy import (
    BacklogFull,
    ConfigurationError,
    Debounce,
    InvalidTask,
    Ordered,
    RateLimit,
    RateLimitedTask,
    RetryAfter,
    Unique,
)


def echo(shop, name="sync", **options):
    return shop.task(name=name, **options)(lambda account, value=0: value)


def values(runs):
    return [run.args[1] for run in runs]


def test_a_duplicate_gets_the_survivors_result(shop):
    sync, fleet = echo(shop, unique=Unique(by="tenant")), shop.open()
    first, second, other = sync.delay("acme", 1), sync.delay("acme", 2), sync.delay("globex", 3)
    assert (first.duplicate, second.duplicate, other.duplicate) == (False, True, False)
    assert second.id == first.id != other.id
    assert sorted(values(fleet.run())) == [1, 3]
    assert second.get() == 1
    assert not sync.delay("acme", 4).duplicate


def test_without_by_the_key_is_all_arguments_however_they_are_passed(shop):
    sync, fleet = echo(shop, unique=Unique()), shop.open()
    sends = [sync.delay("acme"), sync.delay("acme", 0), sync.delay(value=0, account="acme"), sync.delay("acme", 1)]
    assert [each.duplicate for each in sends] == [False, True, True, False]
    assert len(fleet.run()) == 2


@pytest.mark.parametrize("size", [1, 100_000])
def test_keep_last_keeps_the_id_and_takes_the_newest_arguments(shop, size):
    sync, fleet = echo(shop, unique=Unique(by="tenant", keep="last")), shop.open()
    first = sync.delay("acme", "a" * size)
    sync.delay("acme", "b" * size)
    assert "'b" in fleet.tenancy.tasks("acme")[0].argsrepr
    assert [(run.id, run.args[1]) for run in fleet.run()] == [(first.id, "b" * size)]
    assert first.get() == "b" * size


@pytest.mark.parametrize(("until", "expected"), [("start", [0, 0, 1]), ("end", [0, 0])])
def test_a_send_during_a_run_or_its_retry(shop, until, expected):
    @shop.task(bind=True, unique=Unique(by="tenant", until=until))
    def sync(self, account, value):
        if value == 0 and not self.request.retries:
            sync.delay(account, 1)
            raise self.retry(countdown=10)

    fleet = shop.open()
    sync.delay("acme", 0)
    runs = fleet.run()
    assert sync.delay("acme", 2).duplicate
    assert values(runs + fleet.run(duration=20)) == expected


def test_a_retry_is_no_survivor_until_start(shop):
    @shop.task(bind=True, unique=Unique(by="tenant"))
    def sync(self, account, value):
        if value == 0 and not self.request.retries:
            raise self.retry(countdown=10)

    fleet = shop.open()
    sync.delay("acme", 0)
    fleet.run()
    assert not sync.delay("acme", 1).duplicate
    assert values(fleet.run(duration=20)) == [0, 1]


def test_a_duplicate_that_is_due_sooner_brings_the_survivor_forward(shop):
    sync, fleet = echo(shop, unique=Unique(by="tenant")), shop.open()
    first = sync.apply_async(("acme", 1), countdown=600)
    assert sync.apply_async(("acme", 2), countdown=900).duplicate
    assert fleet.run(duration=10) == []
    sync.delay("acme", 3)
    assert [run.id for run in fleet.run()] == [first.id]


@pytest.mark.parametrize(("options", "is_merged"), [({}, False), ({"countdown": 60}, True), ({"expires": 1}, True)])
def test_in_a_run_of_duplicates_only_one_that_changes_the_survivor_makes_a_message(
    shop, monkeypatch, options, is_merged
):
    sync, fleet, made = echo(shop, unique=Unique()), shop.open(), []
    first = sync.apply_async(("acme",), **options)
    sync.apply_async(("acme",), **options)
    create = shop.app.amqp.create_task_message
    monkeypatch.setattr(shop.app.amqp, "create_task_message", lambda *a, **k: made.append(a) or create(*a, **k))
    last = sync.delay("acme")
    assert (last.id, last.duplicate, bool(made)) == (first.id, True, is_merged)
    assert not sync.delay("globex").duplicate
    fleet.advance(5)
    assert first.id in [run.id for run in fleet.run()]
    assert last.get() == 0


@pytest.mark.parametrize("keep", ["first", "last"])
@pytest.mark.parametrize("is_late", [False, True], ids=["while it waits", "while it retries"])
def test_a_survivors_retry_expires_only_when_its_duplicate_would_have_too(shop, keep, is_late):
    @shop.task(bind=True, unique=Unique(until="end", keep=keep))
    def sync(self, account):
        if not self.request.retries:
            raise self.retry(countdown=100)

    fleet, (first, second) = shop.open(), (50, None) if keep == "first" or is_late else (None, 50)
    result = sync.apply_async(("acme",), expires=first)
    runs = fleet.run() if is_late else []
    assert sync.apply_async(("acme",), expires=second).duplicate
    assert [run.id for run in runs + fleet.run(duration=200)] == [result.id] * 2


def test_a_duplicate_spends_no_guard(make_shop):
    shop = make_shop(tenancy_tiers={"free": {"max_backlog": 1, "enqueue_limit": "2/h"}})
    sync, fleet = echo(shop, unique=Unique()), shop.open()
    assert [sync.delay("acme", 1).duplicate for _ in range(4)] == [False, True, True, True]
    with pytest.raises(BacklogFull):
        sync.delay("acme", 2)
    group(sync.s("acme", 1) for _ in range(120))()
    fleet.run()
    assert not sync.delay("acme", 2).duplicate


def test_duplicates_in_one_transaction_spend_one_guard(make_shop, monkeypatch):
    shop, sends = make_shop(tenancy_tiers={"free": {"max_backlog": 2}}, tenancy_default_tier="free"), []
    transaction = SimpleNamespace(get_connection=lambda: shop, on_commit=sends.append)
    monkeypatch.setattr("celery_tenancy.tasks.on_commit.import_module", lambda _: transaction)
    sync, fleet = echo(shop, unique=Unique()), shop.open()
    for value in (1, 1, 1, 2, 2):
        sync.delay_on_commit("acme", value)
    with pytest.raises(BacklogFull):
        sync.delay_on_commit("acme", 3)
    with pytest.raises(BacklogFull):
        sync.apply_async_on_commit(("acme", 1), link=sync.si("acme"))
    for send in sends:
        send()
    assert values(fleet.run()) == [1, 2]


@pytest.mark.parametrize("end", ["revoke", "clear", "expiry", "failure"])
@pytest.mark.parametrize("option", [{"unique": Unique(until="end")}, {"debounce": Debounce(1)}, {"ordered": Ordered()}])
def test_every_end_frees_the_key(shop, end, option):
    failing = [end == "failure"]

    @shop.task(**option)
    def sync(account):
        assert not failing[0]

    fleet = shop.open()
    first = sync.apply_async(("acme",), countdown=5, expires=2 if end == "expiry" else None)
    if end == "revoke":
        fleet.tenancy.cancel(first.id)
    elif end == "clear":
        fleet.tenancy.clear(tenant="acme")
    assert len(fleet.run(throw=False, duration=10)) == failing[0]
    failing[0] = False
    second = sync.delay("acme")
    assert [run.id for run in fleet.run(duration=10)] == [second.id] != [first.id]


def test_a_groups_result_holds_the_survivor_in_each_place(shop):
    sync, fleet = echo(shop, unique=Unique()), shop.open()
    first = sync.delay("acme", 1)
    result = group(sync.s("acme", value) for value in (2, 1, 2, 3))()
    assert [each.duplicate for each in result.results] == [False, True, True, False]
    assert result.results[1].id == first.id
    assert len(fleet.run()) == 3
    assert result.get(timeout=5) == [2, 1, 2, 3]


def test_a_task_that_something_follows_is_never_merged(shop):
    sync, fleet = echo(shop, unique=Unique(by="tenant")), shop.open()
    sync.delay("acme", 0)
    linked = chain(sync.si("acme", 1), sync.si("acme", 2))()
    joined = chord([sync.si("acme", 3), sync.si("acme", 4)], sync.si("acme", 5))()
    sync.apply_async(("acme", 6), link=sync.si("acme", 7))
    assert sorted(values(fleet.run(duration=5))) == list(range(8))
    assert (linked.get(timeout=5), joined.get(timeout=5)) == (2, 5)


def test_a_task_that_a_running_task_sends_under_a_given_id_is_never_merged(shop):
    sync = echo(shop, unique=Unique(by="tenant"))

    @shop.task()
    def parent(account):
        return [sync.apply_async((account,), task_id=each).duplicate for each in (None, "given", None)]

    fleet = shop.open()
    result = parent.delay("acme")
    assert "given" in [run.id for run in fleet.run()]
    assert result.get(timeout=5) == [False, False, True]


def test_sends_merge_if_their_errbacks_are_the_same_and_else_take_turns(shop):
    alerts = []
    alert = shop.task(name="alert")(lambda account, whom: alerts.append(whom))

    @shop.task(bind=True, unique=Unique())
    def sync(self, account):
        raise self.retry(countdown=10, max_retries=1)

    fleet = shop.open()
    errbacks = [alert.si("acme", whom) for whom in ("ann", "ann", "ann", "bob", "ann")]
    sends = [sync.apply_async(("acme",), link_error=each) for each in (*errbacks, None, [errbacks[3]])]
    assert [each.duplicate for each in sends] == [False, True, True, False, True, False, True]
    runs = [run.id for run in fleet.run(throw=False, duration=60) if run.name == "sync"]
    assert runs == [sends[index].id for index in (0, 0, 3, 3, 5, 5)]
    assert alerts == ["ann", "bob"]


def test_a_debounce_waits_for_quiet_and_at_most_max_wait(shop):
    reindex, fleet = echo(shop, debounce=Debounce(5, by="tenant", max_wait=20)), shop.open()
    began, runs = fleet.now, []
    for value in range(15):
        reindex.delay("acme", value)
        runs += fleet.run(duration=3)
    runs += fleet.run(duration=60)
    seen = [(round((run.started_at - began).total_seconds()), run.args[1]) for run in runs]
    assert seen == [(20, 6), (41, 13), (47, 14)]


def test_an_order_survives_retries_waits_priorities_and_countdowns(shop):
    @shop.task(bind=True, ordered=Ordered(by="order", name="orders"))
    def pay(self, account, value, order):
        if value == 0 and not self.request.retries:
            raise self.retry(countdown=10)
        if value == 2 and self.retry_after_count < 2:
            raise RetryAfter(5)

    @shop.task(ordered=Ordered(by="order", name="orders"))
    def ship(account, value, order):
        pass

    fleet = shop.open()
    pay.apply_async(("acme", 0, 1), priority=9)
    blocked = ship.apply_async(("acme", 1, 1), priority=0, countdown=30, queue="shipping")
    pay.delay("acme", 2, 1)
    last = ship.delay("acme", 3, 1)
    pay.delay("acme", "other", 2)
    pay.delay("globex", "foreign", 1)
    assert sorted(values(fleet.run()), key=str) == [0, "foreign", "other"]
    assert fleet.tenancy.status(last.id).reason == "ordered"
    assert blocked.id in [task.id for task in fleet.tenancy.tasks("acme")]
    assert values(fleet.run(duration=20)) == [0]
    assert values(fleet.run(duration=60)) == [1, 2, 2, 2, 3]


@pytest.mark.parametrize(("repair", "expected"), [("replay", [0, 1]), ("discard", [1])])
def test_a_failure_holds_its_key_until_it_is_repaired(make_shop, repair, expected):
    shop, broken = make_shop(tenancy_failed_ttl=10, tenancy_failed_bytes=1), [True]

    @shop.task(ordered=Ordered(on_failure="hold"))
    def apply(account, value):
        assert not (broken[0] and value == 0)

    fleet = shop.open()
    failed, held = apply.delay("acme", 0), apply.delay("acme", 1)
    apply.delay("globex", 2)
    assert sorted(values(fleet.run(throw=False, duration=60))) == [0, 2]
    fleet.advance(60)
    assert fleet.tenancy.status(held.id).reason == "ordered"
    assert fleet.tenancy.failure(failed.id).holds_key
    broken[0] = False
    getattr(fleet.tenancy, repair)(failed.id)
    assert values(fleet.run()) == expected


def test_keys_wait_under_limits_and_pauses(shop):
    apply, fleet = echo(shop, ordered=Ordered(), limits=[RateLimit("2/m", algorithm="fixed")]), shop.open()
    fleet.tenancy.pause(tenant="acme")
    for value in range(5):
        apply.apply_async(("acme", value), priority=9 - value)
    assert fleet.run() == []
    fleet.tenancy.resume(tenant="acme")
    assert values(fleet.run()) == [0, 1]
    assert fleet.tenancy.tenant("acme").waiting == 3
    assert values(fleet.run(duration=200)) == [2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"unique": Unique(by="valeu")}, "unique: by is 'valeu', which names no argument"),
        (lambda: {"unique": Unique(), "ordered": Ordered()}, "both unique and ordered"),
        (lambda: {"debounce": Debounce(5, max_wait=4)}, "max_wait"),
        (lambda: {"unique": True}, r"unique must be Unique\(...\)"),
        (lambda: {"ordered": Ordered(on_failure="hold"), "keep_failed": False}, "needs keep_failed"),
        (lambda: {"unique": Unique(), "base": RateLimitedTask, "tenant_key": None}, "needs base=TenantTask"),
    ],
)
def test_a_bad_declaration_is_named(shop, options, message):
    with pytest.raises(ConfigurationError, match=message):
        assert echo(shop, **options()).name


def test_arguments_that_make_no_key_are_refused(shop):
    sync, _ = echo(shop, unique=Unique(), serializer="pickle"), shop.open()
    with pytest.raises(InvalidTask, match="by="):
        sync.delay("acme", object())


@pytest.mark.parametrize("option", [{"unique": Unique()}, {"preemptible": True}])
def test_the_broker_backlog_refuses_what_it_cannot_do(make_shop, redis_server, option):
    shop = make_shop(tenancy_backlog="broker", broker_url=redis_server.url)
    with pytest.raises(ConfigurationError, match=f"{next(iter(option))} needs tenancy_backlog"):
        echo(shop, **option).delay("acme")
