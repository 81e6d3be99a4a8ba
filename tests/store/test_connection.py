"""How a store reaches Redis, and what it makes of Redis's errors."""

import hashlib

import pytest
import redis

from celery_tenancy.model.errors import FormatError, ScriptError, StoreUnavailable
from celery_tenancy.store import connection
from celery_tenancy.store.connection import Store
from celery_tenancy.store.retries import endlessly
from celery_tenancy.store.scripts import Script


@pytest.fixture
def run_lua(redis_server, monkeypatch):
    def run(source, url=redis_server.url, **options):
        script = Script(source.encode(), hashlib.sha1(source.encode()).hexdigest().encode())
        monkeypatch.setattr(connection, "script", lambda name: script)
        return Store(redis.ConnectionPool.from_url(url), "{tenancy}:", False).run("sample", (), **options)

    return run


@pytest.mark.parametrize(
    "source", ["return missing.field", "return (", "redis.call('NOSUCH')", "redis.call('SELECT', 'x')", "error('own')"]
)
def test_a_bug_in_a_script_is_not_an_outage(run_lua, source):
    with pytest.raises(ScriptError, match="The script 'sample' failed"):
        run_lua(source, patience=endlessly())


@pytest.mark.parametrize("how", ["return", "error"])
def test_a_newer_format_is_named(run_lua, how):
    with pytest.raises(FormatError, match=r"^The store has format 9\.$"):
        run_lua(f"{how}(redis.error_reply('TENANCYFORMAT The store has format 9.'))")


@pytest.mark.parametrize(
    "state",
    [
        "CONFIG SET maxmemory 1",
        "CONFIG SET min-replicas-to-write 1",
        "ACL SETUSER default -set",
        "ACL SETUSER default resetkeys ~*meta",
    ],
)
def test_a_server_that_refuses_a_scripts_command_is_no_bug(run_lua, redis_server, state):
    redis_server.client.execute_command(*state.split())
    with pytest.raises(StoreUnavailable):
        run_lua("redis.call('SET', 'key', 1)")
