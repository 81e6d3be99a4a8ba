import base64
import itertools
from datetime import timedelta
from types import SimpleNamespace

import msgpack
import pytest
from celery import chain
from celery.bin.base import CLIContext
from celery.worker import state
from click.testing import CliRunner

from celery_tenancy import ConfigurationError, NotFound, Tenancy
from celery_tenancy.control.endings import Endings
from celery_tenancy.model.outcomes import Died
from celery_tenancy.store import bodies
from celery_tenancy.surfaces import cli
from celery_tenancy.surfaces.cli import common
from celery_tenancy.testing.server import throwaway_redis
from celery_tenancy.testing.worker import Submission
from celery_tenancy.worker import attempts


def failing(shop):
    return shop.task(name="deliver")(lambda account, value=0: {}[value])


def test_a_replay_runs_on_the_present_tier_of_a_tenant_that_redis_has_forgotten(make_shop):
    plans = {"acme": "free"}
    tiers = {"free": {"weight": 1, "rate_limit": "1/h"}, "pro": {"weight": 5}}
    shop = make_shop(tenancy_tiers=tiers, tenancy_tier_resolver=plans.get)
    deliver, fleet = failing(shop), shop.open()
    deliver.delay("acme"), deliver.delay("acme")
    assert len(fleet.run(throw=False, duration="1d")) == 2
    plans["acme"] = "pro"
    assert fleet.tenancy.replay_all("acme") == 2
    assert [run.tenant.tier for run in fleet.run(throw=False)] == ["pro", "pro"]


def test_whoever_loses_the_race_for_a_large_failure_is_told_that_it_has_gone(shop, monkeypatch):
    deliver, fleet = failing(shop), shop.open()
    sent = deliver.delay("acme", "x" * 100_000)
    fleet.run(throw=False)

    def read_after_a_rival(store, name):
        monkeypatch.undo()
        Tenancy(shop.app).replay(sent.id)
        return bodies.read(store, name)

    monkeypatch.setattr(bodies, "read", read_after_a_rival)
    with pytest.raises(NotFound, match="may have been replayed"):
        fleet.tenancy.replay(sent.id)
    assert len(fleet.run(throw=False)) == 1


@pytest.mark.parametrize("had_succeeded", [False, True])
def test_a_death_that_no_worker_has_told_celery_of_is_told_before_its_replay(shop, monkeypatch, had_succeeded):
    first = shop.task(name="first", max_deliveries=1)(lambda account: 1)
    after, fleet = shop.task(name="after", tenant_key=None)(lambda value: value), shop.open()
    last = chain(first.s("acme"), after.s())()
    with monkeypatch.context() as patch:
        patch.setattr(Submission, "execute", lambda submission: submission.attempt.stop(Died()))
        patch.setattr(Endings, "finish_some", lambda *_: (0, False))
        fleet.run(throw=False)
    if had_succeeded:
        shop.app.backend.mark_as_done(last.parent.id, 1)
    assert fleet.tenancy.replay_all("acme") == (not had_succeeded)
    assert last.parent.state == ("SUCCESS" if had_succeeded else "FAILURE")
    fleet.advance(1)
    assert shop.app.AsyncResult(last.id).state == "PENDING"
    assert [run.name for run in fleet.run(throw=False)] == ([] if had_succeeded else ["first", "after"])


def test_the_broker_backlog_says_that_it_keeps_no_failures(make_shop):
    shop = make_shop(tenancy_backlog="broker")
    with throwaway_redis() as url:
        shop.app.conf.tenancy_redis_url = url
        failing(shop).bind(shop.app)
        with pytest.raises(NotFound, match="broker backlog"):
            Tenancy(shop.app).replay("some-id")
        for command in (["failed"], ["failed", "--by-error"], ["replay", "--tenant", "acme"]):
            result = CliRunner().invoke(cli.tenancy, command, obj=CLIContext(shop.app, True, None))
            assert (result.exit_code, "broker backlog" in result.output) == (0, True)


def test_an_attempt_that_never_reached_the_pool_is_no_run(shop, monkeypatch):
    deliver, fleet = failing(shop), shop.open()
    sent = deliver.delay("acme")
    # On the kit's clock, which stands still, no attempt would have a runtime.
    monkeypatch.setattr(attempts, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    # The worker has heard of a revoke that Redis does not have.
    state.revoked.add(sent.id)
    assert fleet.run() == []
    state.revoked.discard(sent.id)
    assert fleet.tenancy.status(sent.id).state == "CANCELLED"
    assert fleet.tenancy.usage() == []
    monkeypatch.undo()


def test_since_may_be_a_date_or_a_time_and_is_logged(shop):
    deliver, fleet = failing(shop), shop.open()
    for _ in range(2):
        fleet.advance("25h")
        sent = deliver.delay("acme")
        fleet.run(throw=False)
    today, tenancy = fleet.now.date(), fleet.tenancy
    for since in (today, f" {today} ", f"{today} 01:30", f"{today}T01:30Z", f"{today}T03:30+02:00"):
        assert [each.id for each in tenancy.failed(since=since)] == [sent.id]
        assert [row.day for row in tenancy.usage(since=since)] == [today]
    assert tenancy.failed(since=f"{today} 02:30") == []
    with pytest.raises(ConfigurationError, match="2027-13-01"):
        tenancy.usage(since="2027-13-01")
    assert tenancy.discard_all(since=today - timedelta(1)) == 2
    assert tenancy.actions()[0].details == {"since": f"{today - timedelta(1)} 00:00:00+00:00", "count": "2"}


def test_text_that_is_not_unicode_is_searched_like_any_other(shop):
    deliver, tenancy = failing(shop), shop.open().tenancy
    sent = deliver.apply_async(("acme",), argsrepr="caf\udce9")
    assert [each.id for each in tenancy.tasks(contains="f\udce9")] == [sent.id]
    assert (tenancy.task("\udce9"), tenancy.failure("\udce9"), tenancy.failed(error="\udce9")) == (None, None, [])


def test_a_made_up_cursor_is_refused(shop):
    deliver, tenancy = failing(shop), shop.open().tenancy
    deliver.delay("acme")
    for cursor in (["celery"], ["celery", "x"], ["celery", "[celery\0", "x", "y"], []):
        with pytest.raises(ConfigurationError, match="earlier page"):
            tenancy.tasks(after=base64.urlsafe_b64encode(msgpack.packb(["waiting", cursor])).decode())
    with pytest.raises(ConfigurationError, match="earlier page"):
        tenancy.failed(after=1.5)


def test_a_traceback_is_printed_line_for_line(shop, monkeypatch, capsys):
    deliver, fleet = failing(shop), shop.open()
    sent = deliver.delay("acme", "word " * 40)
    fleet.run(throw=False)
    monkeypatch.setenv("COLUMNS", "60")
    common.show("tracebacks", [failure := fleet.tenancy.failure(sent.id)])
    assert {f"  {line}" for line in failure.traceback.splitlines()} <= set(capsys.readouterr().out.splitlines())
