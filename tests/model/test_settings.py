"""Settings, rates and declarations: what people type."""

import datetime

import pytest
from celery import Celery

from celery_tenancy import (
    AbortableTask,
    ConcurrencyLimit,
    ConfigurationError,
    RateLimit,
    RateLimitedTask,
    RetryAfter,
    Tenancy,
    TenantTask,
)
from celery_tenancy.app.extension import extension_of
from celery_tenancy.model.rates import Window, parse_rate
from celery_tenancy.model.text import printable, shorten
from celery_tenancy.store.policy import declared_limits


def settings_of(config, **options):
    app = Celery(set_as_current=False)
    app.config_from_object(config, **options)
    return extension_of(app).settings


@pytest.mark.parametrize(
    ("text", "limit", "seconds"),
    [
        ("10/s", 10, 1),
        (" 20 / M ", 20, 60),
        ("5/h", 5, 3600),
        ("1000/d", 1000, 86400),
        ("100/5m", 100, 300),
        ("10 Per Second", 10, 1),
        ("100 per 5 minutes", 100, 300),
        ("0.5/s", 1, 2),
        ("2.5/s", 2, 0.8),
        (10, 10, 1),
    ],
)
def test_rates(text, limit, seconds):
    assert parse_rate("rate", text).windows == (Window(limit, seconds),)


@pytest.mark.parametrize(
    "text", ["", "100", "fast", "10/x", "-1/s", "0/s", "10/0s", "1,000/m", "9" * 10_000, [], None, True]
)
def test_wrong_rates(text):
    with pytest.raises(ConfigurationError, match="the setting"):
        parse_rate("the setting", text)


def test_case_and_spacing_do_not_matter():
    settings = settings_of(
        {
            "TENANCY_TIERS": {"Free": {"Weight": "2", "rate limit": "5 / S"}, "pro": {"weight": 1.5}},
            "tenancy_default_tier": " free ",
            "tenancy_scheduling": "Strict Priority",
            "tenancy_backlog": " Broker",
            "tenancy_lease": datetime.timedelta(minutes=1),
            "tenancy_queues": {"mail": {"Pause-On-Error": "Yes"}},
        }
    )
    assert (settings.default_tier, settings.scheduling, settings.backlog) == ("Free", "strict-priority", "broker")
    assert (settings.tiers["Free"].weight, str(settings.tiers["Free"].rate_limit), settings.lease) == (2, "5/s", 60)
    assert settings.queues["mail"].pause_on_error is True


def test_the_default_tier_is_the_lightest_and_a_namespace_is_honoured():
    config = {"CELERY_TENANCY_TIERS": {"pro": {"weight": 5}, "free": {}}, "TENANCY_MODEL": "another package's"}
    assert settings_of(config, namespace="CELERY").default_tier == "free"
    for name in ("tenancy_lease", "TENANCY_LEASE"):
        assert settings_of({name: 7}, namespace="CELERY").lease == 7
        assert settings_of({name: 7, "CELERY_TENANCY_LEASE": 8}, namespace="CELERY").lease == 8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tenancy_teirs": {}}, "'tenancy_teirs' is unknown. Did you mean 'tenancy_tiers'"),
        ({"tenacy_tiers": {}}, "Did you mean 'tenancy_tiers'"),
        ({"tenancy_tiers": {"a": {"wieght": 1}}}, r"tenancy_tiers\['a'\].*Did you mean 'weight'"),
        ({"tenancy_tiers": {"a": {"weight": 0}}}, "weight must be a number"),
        ({"tenancy_tiers": {"a": {"weight": float("nan")}}}, "weight must be a number"),
        ({"tenancy_tiers": {"a": {"concurrency": 1.5}}}, "concurrency must be a whole number"),
        ({"tenancy_tiers": {"a": {"rate_limit": "10/fortnight"}}}, "rate_limit: '10/fortnight' is not a rate"),
        ({"tenancy_tiers": {"a": {}, "A": {}}}, "differ only in case"),
        ({"tenancy_tiers": ["a"]}, "tenancy_tiers must be a dict"),
        ({"tenancy_tiers": {"free": {}}, "tenancy_default_tier": "fre"}, "Did you mean 'free'"),
        ({"tenancy_scheduling": "round-robbin"}, "Did you mean 'round-robin'"),
        ({"tenancy_tiers": {"a": {}}, "tenancy_tier_resolver": "nowhere:f"}, "cannot import 'nowhere:f'"),
        ({"tenancy_lease": -1}, "tenancy_lease"),
        ({"tenancy_key_prefix": "{a}"}, "braces"),
        ({"tenancy_redis_url": "http://user:hunter2@host"}, "tenancy_redis_url must be a URL"),
    ],
)
def test_a_wrong_setting_is_named(config, message):
    with pytest.raises(ConfigurationError, match=message) as caught:
        settings_of(config)
    assert "hunter2" not in str(caught.value)


@pytest.mark.patch("worker.callback")
def test_a_wrong_setting_stops_the_worker(make_fleet):
    worker = make_fleet().worker(wait=False, tenancy_leese=5)
    assert worker.popen.wait(60) == 2
    assert worker.log().endswith("'tenancy_leese' is unknown. Did you mean 'tenancy_lease'?\n")
    assert "Traceback" not in worker.log()


def test_another_broker_needs_a_redis_url():
    with pytest.raises(ConfigurationError, match="tenancy_redis_url is needed"):
        Tenancy(Celery(broker="memory://", set_as_current=False)).queues()


def register(**options):
    def send_mail(user_id, tokens=1):
        pass

    return Celery(set_as_current=False).task(shared=False, lazy=False, **options)(send_mail)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": TenantTask, "tenant_key": "user"}, "tenant_key is 'user', which names no argument.*'user_id'"),
        ({"base": TenantTask, "tenant_key": 3}, "tenant_key must be"),
        ({"base": RateLimitedTask, "limits": [RateLimit("1/s", by="usr_id")]}, "by is 'usr_id'"),
        ({"base": RateLimitedTask, "limits": [RateLimit("1/s", cost="token")]}, "cost is 'token'"),
        ({"base": RateLimitedTask, "limits": ["1/s"]}, "limits must be a list of RateLimit"),
        ({"base": RateLimitedTask, "limits": [RateLimit("1/s", name="a")] * 2}, "listed twice"),
        ({"base": RateLimitedTask, "rate_limit": "often"}, "rate_limit: 'often' is not a rate"),
        ({"base": RateLimitedTask, "tenant_key": "user_id"}, "needs base=TenantTask"),
        ({"base": AbortableTask, "limits": [ConcurrencyLimit(1)]}, "needs base=RateLimitedTask"),
        ({"base": AbortableTask, "max_deliveries": 0}, "max_deliveries"),
    ],
)
def test_a_wrong_declaration_fails_at_registration(options, message):
    with pytest.raises(ConfigurationError, match=message):
        register(**options)


def test_one_name_is_one_budget():
    plans = [register(base=RateLimitedTask, limits=[RateLimit(rate, name="api")])._tenancy for rate in ("1/s", "2/s")]
    with pytest.raises(ConfigurationError, match="'api' is one budget"):
        declared_limits(plans)


def test_text_is_made_safe_to_show():
    assert printable("a\x1b[2J\nb é") == "a\\x1b[2J\\nb é"
    assert shorten("sk-live-0123456789").startswith("sk-l…")
    assert "0123" not in shorten("sk-live-0123456789")
    assert shorten("abc")[0] == "…"


def test_values_from_the_environment():
    tier = {"weight": "", "concurrency": " ", "queue": "", "rate_limit": "10/s, 100/m", "max_backlog": "5"}
    empty = dict.fromkeys(("tenancy_backlog", "tenancy_redis_url", "tenancy_tier_resolver", "tenancy_queues"), "")
    durations = {"tenancy_lease": "30s", "tenancy_status_ttl": "1h", "tenancy_max_countdown": "1 Min 30 s"}
    settings = settings_of({**empty, **durations, "tenancy_tiers": {"free": tier, "pro": ""}})
    assert (settings.lease, settings.status_ttl, settings.max_countdown) == (30, 3600, 90)
    assert (settings.backlog, settings.redis_url, settings.tier_resolver, settings.queues) == (None, None, None, {})
    free = settings.tiers["free"]
    assert (free.weight, free.concurrency, free.queue, free.max_backlog) == (1, None, None, 5)
    assert str(free.rate_limit) == "10/s, 100/m"
    assert settings_of({"tenancy_queues": '{"mail": {"retry_delay": "2m"}}'}).queues["mail"].retry_delay == 120


@pytest.mark.parametrize("text", ["30 parsecs", "s", "1h soon", "-5s", "nan", "9" * 200 + "s"])
def test_text_that_is_no_duration(text):
    with pytest.raises(ConfigurationError, match="tenancy_lease must be a time"):
        settings_of({"tenancy_lease": text})


NOON = datetime.datetime(2030, 1, 2, 12, tzinfo=datetime.timezone.utc)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(each, 0) for each in (-0.2, "-1", 0, "0", datetime.timedelta(seconds=-1), "Sun, 06 Nov 1994 08:49:37 GMT")],
        *[(each, 120) for each in (120, " 120 ", b"120", "2m", datetime.timedelta(minutes=2))],
        *[(each, 60) for each in (NOON, NOON.replace(tzinfo=None), "Wed, 02 Jan 2030 12:00:00 GMT")],
        *[(each, 60) for each in ("Wednesday, 02-Jan-30 12:00:00 GMT", "Wed Jan  2 12:00:00 2030")],
    ],
)
def test_retry_after_takes_what_the_header_holds(monkeypatch, given, seconds):
    monkeypatch.setattr("time.time", lambda: NOON.timestamp() - 60)
    assert RetryAfter(given).countdown == seconds


@pytest.mark.parametrize("given", [None, "", "soon", float("nan"), float("inf"), True])
def test_retry_after_refuses_what_is_no_time(given):
    with pytest.raises(ConfigurationError, match="RetryAfter must be a time"):
        RetryAfter(given)
