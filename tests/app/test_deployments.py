"""Redis as people run it."""

import subprocess

import pytest
import redis

from tests.harness.processes import free_port, until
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
    own_url = f"{url}?ssl_ca_certs={certificate}"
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


def test_a_three_node_cluster_is_refused(make_fleet, cleanup, tmp_path):
    buses = [free_port() for _ in range(3)]
    nodes = [cleanup(RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", bus)) for bus in buses]
    for node, slots in zip(nodes, ((0, 5000), (5001, 10_000), (10_001, 16_383)), strict=True):
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
    until(lambda: all("cluster_state:ok" in str(node.client.execute_command("CLUSTER", "INFO")) for node in nodes))
    assert "Redis Cluster is not supported" in refusal_of(make_fleet(tenancy_redis_url=nodes[0].url))


def test_a_worker_starts_before_its_redis(make_fleet, cleanup, tmp_path):
    server = cleanup(RedisServer(tmp_path))
    server.crash()
    fleet = make_fleet(tenancy_redis_url=server.url)
    fleet.worker()
    assert fleet.plain.delay("ordinary").get(20) == "ordinary"
    server.start()
    assert fleet.work.delay("ours").get(20) == "ours"
