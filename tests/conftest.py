import uuid

import pytest

from celery_tenancy import Tenancy
from tests.harness.fleet import Fleet
from tests.harness.keys import stray_keys
from tests.harness.processes import until
from tests.harness.servers import RabbitMQ, RedisServer

TIERS = {"free": {"weight": 1}, "pro": {"weight": 5}, "enterprise": {"weight": 20}}


class TestFleet(Fleet):
    __test__ = False

    def __init__(self, folder, server, **config):
        self.redis = server
        super().__init__(folder, "tests.project", **config)
        self.tenancy = Tenancy(self.app)
        self.app.set_current()
        self.in_broker = config.get("tenancy_backlog") == "broker"

    def open(self, gate):
        (self.folder / gate).touch()

    def labels(self, kind="start", **wanted):
        return [event.label for event in self.history(kind, **wanted)]

    def status(self, result):
        return self.tenancy.status(result.id)

    def wait_status(self, result, state=None, reason=None):
        def reached():
            status = self.status(result)
            return status and state in (None, status.state) and reason in (None, status.reason) and status

        return until(reached, f"the status {state} {reason}")

    def assert_tidy(self):
        """Once all work is over, nothing of it may be left."""
        try:
            until(lambda: not stray_keys(self.redis.client), timeout=10)
        except TimeoutError:
            pytest.fail(f"Stray keys: {stray_keys(self.redis.client)}")


@pytest.fixture
def cleanup():
    """Takes servers and processes, and kills them after the test."""
    owned = []
    yield lambda thing: owned.append(thing) or thing
    for thing in reversed(owned):
        thing.kill()


@pytest.fixture
def redis_server(tmp_path, cleanup):
    return cleanup(RedisServer(tmp_path))


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    server = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"))
    yield server
    server.kill()


@pytest.fixture
def make_fleet(tmp_path, redis_server):
    fleets = []

    def make(server=redis_server, **config):
        defaults = {"broker_url": server.url, "result_backend": server.url, "tenancy_tiers": TIERS}
        fleets.append(TestFleet(tmp_path, server, **{**defaults, **config}))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.close()
        for process in fleet.processes:
            print(f"--- {process.log_path.name}\n{process.log()[-6000:]}")
            assert "failed, and tries again" not in process.log()


def rabbit(name):
    return pytest.param(name, marks=pytest.mark.rabbitmq)


@pytest.fixture(params=["redis", "broker", rabbit("classic"), rabbit("quorum"), rabbit("redis-beside-rabbitmq")])
def backlog(request, redis_server):
    """The settings for each place where tasks can wait."""
    name = request.param
    config = {"tenancy_backlog": "redis" if name.startswith("redis") else "broker"}
    if name not in ("redis", "broker"):
        unique = uuid.uuid4().hex[:8]
        config.update(
            broker_url=request.getfixturevalue("rabbitmq").url,
            tenancy_redis_url=redis_server.url,
            tenancy_max_countdown=1,
            task_default_queue=f"tasks{unique}",
            control_exchange=f"control{unique}",
        )
    if name == "quorum":
        config.update(task_default_queue_type="quorum", task_create_missing_queue_type="quorum")
    return config


@pytest.fixture
def any_fleet(make_fleet, backlog):
    """Like ``make_fleet``, once for each backlog."""
    return lambda **config: make_fleet(**{**backlog, **config})


@pytest.fixture(params=["prefork", "threads", "gevent", "solo"])
def pool(request):
    return request.param
