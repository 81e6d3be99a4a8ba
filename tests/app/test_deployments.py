"""Redis as people run it."""

import functools
import pickle
import ssl
import subprocess
import sys
import uuid

import celery
import pytest
import redis
from celery import Celery, group

from celery_tenancy import ConfigurationError, Tenancy
from celery_tenancy.app.extension import extension_of
from tests.harness.processes import PATIENCE, ROOT, Process, celery_command, free_port
from tests.harness.servers import RedisServer


def assert_works(fleet, **worker):
    fleet.worker(**worker)
    fleet.keyed.delay("acme", "done")
    fleet.wait("end", label="done")
    listening = fleet.listens.delay()
    fleet.wait("start", task="listens")
    assert fleet.tenancy.cancel(listening.id)
    fleet.wait_status(listening, "CANCELLED")


def test_tls(make_fleet, cleanup, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", *names]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    plain = cleanup(RedisServer(tmp_path))
    try:
        plain.client.config_set("tls-key-file", str(key), "tls-cert-file", str(certificate), "tls-auth-clients", "no")
    except redis.ResponseError:
        pytest.skip("This Redis was built without TLS.")
    plain.client.config_set("tls-port", port := free_port())
    url = f"rediss://127.0.0.1:{port}/0"
    options = {"ssl_cert_reqs": 2, "ssl_ca_certs": str(certificate)}
    assert_works(make_fleet(plain, broker_url=url, broker_use_ssl=options, result_backend=None))
    own_url = f"{url}?ssl_ca_certs={certificate}&ssl_cert_reqs=CERT_REQUIRED"
    assert_works(make_fleet(tenancy_redis_url=own_url, tenancy_key_prefix="own"))


@pytest.mark.parametrize("channels", ["&{tenancy}:*", "resetchannels"])
def test_a_password_and_a_restricted_user(make_fleet, cleanup, tmp_path, channels):
    server = cleanup(RedisServer(tmp_path, "--requirepass", "admin", password="admin"))
    rights = ["on", ">hunter2", "~{tenancy}:*", channels, "+@all", "-@admin", "-@dangerous"]
    server.client.execute_command("ACL", "SETUSER", "tenancy", *rights)
    fleet = make_fleet(tenancy_redis_url=f"redis://tenancy:hunter2@127.0.0.1:{server.port}/0")
    assert_works(fleet)
    assert any("does not answer INFO" in finding.problem for finding in fleet.tenancy.doctor())
    assert "hunter2" not in fleet.processes[0].log() + fleet.cli("report").stdout


def test_a_unix_socket(make_fleet, cleanup, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unix")
    server = cleanup(RedisServer(folder, "--unixsocket", folder / "s"))
    assert_works(make_fleet(server, broker_url=f"redis+socket://{folder}/s?virtual_host=2", result_backend=None))
    assert_works(make_fleet(tenancy_redis_url=f"unix://{folder}/s?db=3"))
    assert set(server.client.info("keyspace")) == {"db2", "db3"}


def test_global_keyprefix_keeps_two_projects_apart(make_fleet):
    one, two = (
        make_fleet(broker_transport_options={"global_keyprefix": name}, result_backend=None)
        for name in ("one:", "two:")
    )
    waiting = two.keyed.delay("acme")
    assert_works(one)
    assert (two.status(waiting).reason, one.status(waiting)) == ("no-worker", None)
    assert {key[:4] for key in one.redis.client.scan_iter()} == {b"one:", b"two:"}


def refusal_of(fleet):
    worker = fleet.worker(wait=False)
    assert worker.popen.wait(60) != 0
    return worker.log()


def test_a_redis_that_may_evict_tasks_is_refused(make_fleet):
    fleet = make_fleet()
    fleet.redis.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    assert "may evict waiting tasks: its maxmemory-policy is allkeys-lru" in refusal_of(fleet)


def test_a_list_of_redis_servers_needs_a_store_of_its_own(make_fleet):
    fleet = make_fleet()
    both = f"redis://127.0.0.1:{free_port()}/0;{fleet.redis.url}"
    worker = fleet.worker(wait=False, broker_url=both)
    assert worker.popen.wait(PATIENCE) != 0
    assert "tenancy_redis_url is needed: broker_url lists several servers" in worker.log()
    with pytest.raises(ConfigurationError, match="is not in a cluster"):
        Tenancy(fleet.make_app(tenancy_redis_url=both)).queues()

    fleet = make_fleet(broker_url=both, tenancy_redis_url=fleet.redis.url)
    fleet.plain.delay()
    # A group is sent with a producer, which has failed over by now.
    assert fleet.status(group([fleet.work.s()]).delay()[0]).state == "PENDING"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rediss://host?ssl_cert_reqs=CERT_NONE", {"ssl_cert_reqs": ssl.CERT_NONE, "port": 6379, "db": 0}),
        ("rediss://host/?ssl_cert_reqs=CERT_OPTIONAL", {"ssl_cert_reqs": ssl.CERT_OPTIONAL}),
        ("rediss://host:1/2", {"ssl_cert_reqs": ssl.CERT_REQUIRED, "port": 1, "db": 2}),
        ("redis://host?ssl_cert_reqs=required&ssl_check_hostname=false", {"ssl_check_hostname": False}),
        ("redis://me:p%40ss@host/3?heartbeat=5", {"username": "me", "password": "p@ss", "db": 3}),
        ("redis://host?db=4&socket_timeout=2.5", {"db": 4, "socket_timeout": 2.5}),
        ("redis://", {"host": "127.0.0.1", "client_name": "given"}),
    ],
)
def test_a_url_takes_the_options_of_kombu_and_of_redis_py(url, expected):
    settings = {"tenancy_redis_url": url, "tenancy_redis_options": {"client_name": "given"}}
    pool = extension_of(Celery(set_as_current=False, **settings)).store.primary.pool
    assert {name: pool.connection_kwargs[name] for name in expected} == expected
    assert isinstance(pool.make_connection(), redis.SSLConnection) == ("ssl" in url or "rediss" in url)


def test_a_misspelt_tls_option_does_not_switch_verification_off():
    with pytest.raises(ConfigurationError, match="cannot be read"):
        Tenancy(Celery(set_as_current=False, tenancy_redis_url="rediss://host?ssl_cert_reqs=requird")).queues()


def test_many_senders_share_the_connections_that_the_pool_allows(redis_server):
    redis_server.client.config_set("maxclients", 40)
    command = [sys.executable, "-m", "tests.app.many_senders", redis_server.url]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as senders:
        assert senders.stdout.readline() == "100\n"
        clients = redis_server.client.client_list()
        assert len([each for each in clients if each["cmd"].startswith("eval")]) <= 5
        assert len(clients) <= 1 + 2 * 5


@pytest.mark.parametrize("wrap", [lambda function: function, functools.partial, functools.cache])
def test_a_pickled_app_finds_a_resolver_that_has_no_name(wrap):
    app = Celery(uuid.uuid4().hex, set_as_current=False)
    app.config_from_object({"CELERY_TENANCY_TIER_RESOLVER": wrap(lambda tenant: "pro")}, namespace="CELERY")
    app.conf.update(tenancy_tiers={"free": {}, "pro": {}})
    assert extension_of(pickle.loads(pickle.dumps(app))).settings.tier_resolver("acme") == "pro"


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery 5.6 only forks.")
@pytest.mark.patch("Celery.__reduce_keys__")
def test_a_lambda_resolver_reaches_a_spawned_child(redis_server, cleanup, tmp_path):
    command = celery_command("tests.app.spawned_project", "worker", "-c", 1, "--without-mingle", "-l", "INFO")
    cleanup(Process(command, tmp_path / "worker.log", {"SPAWNED_URL": redis_server.url})).wait_for_log("ready.")
    with Celery(broker=redis_server.url, backend=redis_server.url, set_as_current=False) as app:
        assert app.send_task("asks").get(PATIENCE) == ["pro", "free"]


def test_a_worker_starts_before_its_redis(make_fleet, cleanup, tmp_path):
    server = cleanup(RedisServer(tmp_path))
    server.crash()
    fleet = make_fleet(tenancy_redis_url=server.url)
    fleet.worker()
    assert fleet.plain.delay("ordinary").get(20) == "ordinary"
    server.start()
    assert fleet.work.delay("ours").get(20) == "ours"
