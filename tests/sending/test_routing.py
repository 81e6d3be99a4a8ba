"""A task goes where plain Celery sends it, and starts in the order that its broker would give."""

import re

import pytest
from celery import Celery
from celery.exceptions import Reject
from kombu import Exchange, Queue
from prometheus_client import CollectorRegistry

from celery_tenancy import Draining, TenantTask
from celery_tenancy.app.extension import extension_of
from celery_tenancy.sending.backlog import rank_of
from celery_tenancy.surfaces.metrics import TenancyCollector
from celery_tenancy.tasks.attempt import current_attempt
from tests.conftest import rabbit
from tests.harness.processes import PATIENCE, ROOT, until

on_rabbitmq = pytest.mark.parametrize("backlog", [rabbit("classic")], indirect=True)


def add_topics(project):
    conf = project.app.conf
    name = conf.task_default_queue
    topics = Exchange(f"{name}-topics", "topic")
    keys = {name: "task.#", f"{name}-feeds": "feed.#", f"{name}-audit": "*.audited"}
    conf.task_queues = [Queue(queue, topics, key) for queue, key in keys.items()]

    @project.task(name="where", base=TenantTask, bind=True)
    def where(self, label):
        project.note("ran", label=label, queue=current_attempt.get().grant.queue.removeprefix(name))


@pytest.mark.patch("connection.transport._deliver", case="redis")
def test_a_topic_exchange_routes_by_key(any_fleet):
    fleet = any_fleet(extend=f"{__name__}:add_topics")
    fleet.worker()
    for key in (None, "task.x", "feed.import", "feed.audited"):
        fleet.where.apply_async([str(key)], routing_key=key, tenant="acme")
    ran = sorted((event.label, event.queue) for event in fleet.wait("ran", 5))
    assert ran == [
        ("None", ""),
        ("feed.audited", "-audit"),
        ("feed.audited", "-feeds"),
        ("feed.import", "-feeds"),
        ("task.x", ""),
    ]
    fleet.tenancy.drain("acme")
    with pytest.raises(Draining):
        fleet.where.apply_async([""], routing_key="feed.import", tenant="acme")


def test_a_route_that_names_no_queue_ends_in_the_default_one(make_fleet):
    fleet = make_fleet(task_routes={"work": {"priority": 3}})
    assert fleet.status(fleet.work.delay()).queue == "celery"


def start_order(fleet, sends, *options):
    """Of plain tasks, and of ours."""
    for task in (fleet.plain, fleet.work):
        for label, send in enumerate(sends):
            task.apply_async([label], **send)
    fleet.worker("--prefetch-multiplier", 1, *options, size=1)
    fleet.wait("end", 2 * len(sends))
    return fleet.labels(task="plain"), fleet.labels(task="work")


def test_priorities_mean_what_they_do_on_redis(make_fleet):
    plain, ours = start_order(make_fleet(), [{"priority": each} for each in (12, 3, None, 9, 6, 0, -1)])
    assert plain == ours == [2, 5, 6, 1, 4, 0, 3]


@pytest.mark.parametrize("backlog", [rabbit("redis-beside-rabbitmq")], indirect=True)
@pytest.mark.parametrize(("highest", "expected"), [(10, [2, 4, 0, 1, 3]), (None, [0, 1, 2, 3, 4])])
def test_priorities_mean_what_they_do_on_rabbitmq(any_fleet, highest, expected):
    fleet = any_fleet(task_queue_max_priority=highest)
    plain, ours = start_order(fleet, [{"priority": each} for each in (3, None, 10, 0, 200)])
    assert plain == ours == expected


@pytest.mark.parametrize(("steps", "ranks"), [(None, [0, 1, 4, 5, 0]), ([0, 5], [0, 0, 0, 5, 0])])
def test_redis_has_ten_priorities_unless_steps_are_given(steps, ranks):
    app = Celery(broker="redis://", broker_transport_options={"priority_steps": steps}, set_as_current=False)
    assert [rank_of(app, each) for each in (None, 1, "4", 5, "high")] == ranks


@pytest.mark.parametrize(("strategy", "first"), [("priority", "urgent"), ("sorted", "bulk")])
def test_queues_are_served_in_the_order_that_the_transport_is_given(make_fleet, strategy, first):
    fleet = make_fleet(broker_transport_options={"queue_order_strategy": strategy})
    for queue in ["bulk", "urgent"] * 6:
        fleet.work.apply_async([queue], queue=queue, tenant="acme")
    fleet.worker("-Q", "urgent,bulk", size=1)
    assert [event.label for event in fleet.wait("start", 12)[:6]] == [first] * 6


def test_the_broker_backlog_keeps_that_order_among_the_messages_that_it_holds(make_fleet):
    fleet = make_fleet(broker_transport_options={"queue_order_strategy": "priority"}, tenancy_backlog="broker")
    fleet.worker("-Q", "urgent,bulk", "--prefetch-multiplier", 20, size=1)
    fleet.work.apply_async(["first"], {"gate": "go"}, queue="urgent", tenant="acme")
    fleet.wait("start")
    for queue in ["bulk", "urgent"] * 6:
        fleet.work.apply_async([queue], queue=queue, tenant="acme")
    until(lambda: fleet.redis.client.hlen("unacked") == 12)
    fleet.open("go")
    assert [event.label for event in fleet.wait("start", 13)[1:7]] == ["urgent"] * 6


def add_dead_letters(project):
    conf = project.app.conf
    name = conf.task_default_queue
    arguments = {"x-dead-letter-exchange": f"{name}-dead"}
    conf.task_queues = [Queue(name, Exchange(name), name, queue_arguments=arguments, message_ttl=project.config["ttl"])]

    @project.task(name="rejects", base=TenantTask, acks_late=True)
    def rejects():
        if not project.is_open("mended"):
            raise Reject(requeue=False)


def dead_letters(fleet, connection):
    name = fleet.app.conf.task_default_queue
    queue = Queue(f"{name}-dead", Exchange(f"{name}-dead"), name)(connection.default_channel)
    queue.declare()
    return queue


@on_rabbitmq
def test_a_rejected_task_is_dead_lettered_under_its_own_key_and_can_come_back(any_fleet):
    fleet = any_fleet(extend=f"{__name__}:add_dead_letters", ttl=None, tenancy_tiers={"free": {"rate_limit": "1/2s"}})
    with fleet.app.connection() as connection:
        dead = dead_letters(fleet, connection)
        # The second is held back, and so published again.
        results = [fleet.rejects.apply_async(tenant="acme") for _ in range(2)]
        fleet.worker()
        letters = [until(dead.get) for _ in results]
        assert [letter.headers["id"] for letter in letters] == [result.id for result in results]
        fleet.wait_status(results[0], "FAILED")
        fleet.open("mended")
        same = {name: getattr(letters[0], name) for name in ("headers", "content_type", "content_encoding")}
        connection.Producer().publish(letters[0].body, routing_key=fleet.app.conf.task_default_queue, **same)
    fleet.wait_status(results[0], "COMPLETED")


@on_rabbitmq
def test_a_tiers_queue_has_the_time_to_live_of_its_base(any_fleet):
    fleet = any_fleet(extend=f"{__name__}:add_dead_letters", ttl=0.1)
    with fleet.app.connection() as connection:
        dead = dead_letters(fleet, connection)
        result = fleet.keyed.delay("acme")
        assert until(dead.get).headers["id"] == result.id


@on_rabbitmq
def test_a_tiers_own_queue_is_declared_as_celery_declares_it(any_fleet, backlog):
    own = f"{backlog['task_default_queue']}-own"
    fleet = any_fleet(task_queue_max_priority=10, tenancy_tiers={"pro": {"queue": own}, "free": {"weight": 2}})
    fleet.worker()
    assert fleet.keyed.delay("acme").get(PATIENCE) == ["acme", "pro"]
    assert fleet.plain.apply_async(["plain"], queue=own).get(PATIENCE) == "plain"


def test_a_tiers_queue_takes_every_option_of_a_queue_that_only_the_call_names():
    app = Celery(broker="amqp://", tenancy_tiers={"free": {}}, set_as_current=False)
    options = {"message_ttl": 1.0, "expires": 9.0, "max_length": 5, "max_priority": 3, "auto_delete": True}
    declared = extension_of(app).queues.declaration("jobs.free", Queue("jobs", **options))
    assert {name: getattr(declared, name) for name in options} == options


def test_the_manuals_autoscaling_query_counts_a_tiers_own_queue(make_fleet):
    fleet, registry = make_fleet(tenancy_tiers={"pro": {"queue": "pro"}}), CollectorRegistry()
    registry.register(TenancyCollector(fleet.app))
    for _ in range(100):
        fleet.keyed.delay("acme")
    query = re.search(r"query: sum\((.*)\)", (ROOT / "docs/monitoring.rst").read_text())[1]
    terms = [re.fullmatch(r'(\w+)(?:\{queue="(.*)"\})?', term).groups() for term in query.split(" + ")]
    samples = [sample for family in registry.collect() for sample in family.samples]
    counted = [
        s.value for name, queue in terms for s in samples if s.name == name and queue in (None, s.labels["queue"])
    ]
    assert sum(counted) == 100


def add_retrying(project):
    jobs = Exchange("jobs", "direct")
    project.app.conf.task_queues = [Queue("celery"), Queue("fast", jobs, "fast"), Queue("slow", jobs, "slow")]

    def body(self, again):
        came = self.request.delivery_info
        project.note("ran", task=self.name, address=[came["exchange"], came["routing_key"]])
        if not self.request.retries:
            raise self.retry(countdown=0, **again)

    project.task(name="ours", base=TenantTask, bind=True)(body)
    project.task(name="celerys", bind=True)(body)


@pytest.mark.parametrize(
    ("again", "route"),
    [({"routing_key": "slow"}, None), ({"queue": "slow"}, None), ({}, {"exchange": "jobs", "routing_key": "slow"})],
)
def test_a_retry_through_an_exchange_goes_where_celerys_does(make_fleet, again, route):
    fleet = make_fleet(extend=f"{__name__}:add_retrying", task_routes=route and {"*": route})
    fleet.worker()
    for task in (fleet.ours, fleet.celerys):
        task.apply_async([again], exchange="jobs", routing_key="fast")
    fleet.wait("ran", 4)
    ours, celerys = ([event.address for event in fleet.history("ran", task=name)] for name in ("ours", "celerys"))
    assert ours == celerys
