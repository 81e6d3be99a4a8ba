import uuid

import pytest

from celery_tenancy import Tenancy
from tests.harness.fleet import Fleet
from tests.harness.leaks import leaked_keys, strays_of
from tests.harness.processes import PATIENCE, until
from tests.harness.servers import RabbitMQ, RedisServer

TIERS = {"free": {"weight": 1}, "pro": {"weight": 5}, "enterprise": {"weight": 20}}


def pytest_configure(config):
    config.addinivalue_line("markers", "damages_store(reason): leaves keys behind on purpose, so skips the leak check")
    config.addinivalue_line("markers", "patch(*rows, case): fails without these rows of the table of patches")


def assert_no_leak(request, config):
    if not request.node.get_closest_marker("damages_store"):
        leaked = leaked_keys(config)
        # Once is enough, though a fleet and its Redis both look.
        if leaked:
            request.node.add_marker(pytest.mark.damages_store("reported"))
        assert not leaked, f"Keys that outlast all work: {leaked}"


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

    def settled(self, running=0):
        """Every start, once ``running`` tasks stand at their gates and Redis holds back all the others.

        Unlike ``wait``, it also sees a start too many.
        """

        def at_rest():
            queues = self.tenancy.queues()
            counted = sum(each.runnable for each in queues), sum(each.running for each in queues)
            return counted == (0, running) and len(self.history("start")) - len(self.history("end")) == running

        until(at_rest, f"all but {running} tasks to end or be held")
        return self.history("start")

    def assert_tidy(self):
        """All work ends by itself and leaves nothing. The check that ends every test would first cancel it."""
        try:
            until(lambda: not strays_of(self.app), timeout=PATIENCE / 3)
        except TimeoutError:
            pytest.fail(f"Stray keys: {strays_of(self.app)}")


@pytest.fixture
def cleanup(request):
    """Takes servers and processes. After the test it checks each Redis for leaked keys, and kills them all."""
    owned = []
    yield lambda thing: owned.append(thing) or thing
    servers = [thing for thing in owned if type(thing) is RedisServer]
    try:
        for thing in reversed(owned):
            if thing not in servers:
                thing.kill()
        for server in servers:
            # A replica or a cluster's node cannot be used alone. The fleet on it has had its check.
            if server.alive and not {"--replicaof", "--cluster-enabled"} & set(server.command):
                assert_no_leak(request, {"broker_url": server.url})
    finally:
        for server in servers:
            server.kill()


@pytest.fixture
def redis_server(tmp_path, cleanup):
    return cleanup(RedisServer(tmp_path))


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    server = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"))
    yield server
    server.kill()


@pytest.fixture
def make_fleet(request, tmp_path, redis_server):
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
    for fleet in fleets:
        assert not any("failed, and tries again" in process.log() for process in fleet.processes)
        assert_no_leak(request, fleet.config)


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
