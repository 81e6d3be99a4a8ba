"""Where the judge makes an allowance, a fleet that takes any more must still be caught."""

from dataclasses import replace
from unittest import mock

import pytest

from celery_tenancy.bootstep.node import Node

from .scenario import Code, Rate, Scenario, Send, Task, Terms
from .trial import try_out


def flood(rate, *actions):
    code, sends = Code({"free": Terms(rate=rate)}, {"task": Task()}), [Send("free-1", "task", 2)] * 120
    return Scenario(code, [(["celery"], 1)], [(0, "send", sends), *actions], claims_ahead=True)


@pytest.mark.parametrize(
    "scenario",
    [flood(Rate(((80, 1000),))), flood(None, (150, "override", "free-1", "rate", Rate(((9, 1000),)), 1500))],
    ids=["set before the claims", "set between a claim and its start"],
)
def test_one_start_over_a_rate_is_caught(redis_server, monkeypatch, scenario):
    trial = try_out(scenario, redis_server)
    assert not trial.broken, trial.account()
    assert any(what == "claim" for _, what, *_ in trial.play.log)

    texts = Rate.texts.fget
    one_more = property(lambda rate: texts(replace(rate, windows=[(limit + 1, each) for limit, each in rate.windows])))
    monkeypatch.setattr(Rate, "texts", one_more)
    assert try_out(scenario, redis_server).broken.promise == "Safe"


def test_a_wake_up_that_a_frozen_worker_took_may_cost_only_one_renewal(redis_server, monkeypatch):
    code, sends = Code({"free": Terms()}, {"task": Task()}), [Send("free-1", "task", 2)] * 20
    scenario = Scenario(code, [(["celery"], 1)], [(100, "freeze", 0), (200, "send", sends)], lease=8000)
    trial = try_out(scenario, redis_server)
    assert not trial.broken, trial.account()
    assert trial.play.runs[0].at == 100 + 8000 / 5

    on_renewal = Node._on_renewal

    def without_waking(node, renewal):
        with mock.patch.object(node.claims, "wake"):
            on_renewal(node, renewal)

    monkeypatch.setattr(Node, "_on_renewal", without_waking)
    assert "Busy: job 0" in str(try_out(scenario, redis_server).broken)
