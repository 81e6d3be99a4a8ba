"""The scenarios. Each has a task of its own, which ``tasks.body`` implements, and shares its site's workers."""

from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

from celery import chain, chord, group
from kombu import Exchange, Queue

from . import acts, tasks
from . import differences as d
from .acts import call, canvas, caught, do, in_order, unstored

LONG_AGO, FAR_AHEAD = (datetime(year, 2, 3, 4, 5, 6, tzinfo=timezone.utc) for year in (2001, 2101))
FEEDS, JOBS = Exchange("feeds", "topic"), Exchange("jobs", "direct")


class Site(NamedTuple):
    """Settings, and the workers that have them."""

    settings: dict
    pool: str = "prefork"
    #: Each worker's ``-Q``.
    workers: tuple = ("celery",)
    has_tenant: bool = True


SITES = {
    "defaults": Site({"accept_content": ["json", "msgpack", "pickle"]}),
    "changed": Site(
        {
            "task_acks_late": True,
            "task_reject_on_worker_lost": True,
            "task_track_started": True,
            "task_inherit_parent_priority": True,
            "task_default_priority": 3,
            "task_default_queue": "work",
            "task_compression": "zlib",
            "task_serializer": "pickle",
            "result_serializer": "pickle",
            "accept_content": ["json", "pickle"],
            "task_time_limit": 600,
            "task_soft_time_limit": 500,
            "task_store_errors_even_if_ignored": True,
            "task_allow_error_cb_on_chord_header": True,
            "task_annotations": {"task_annotations": {"max_retries": 1}},
            "timezone": "Asia/Kolkata",
            "worker_direct": True,
            "worker_prefetch_multiplier": 1,
            "worker_disable_rate_limits": True,
            "worker_deduplicate_successful_tasks": True,
            "broker_transport_options": {"global_keyprefix": "site:"},
        },
        workers=("work",),
        has_tenant=False,
    ),
    "routed": Site(
        {
            "task_queues": [
                Queue("celery"),
                Queue("feeds", FEEDS, "feed.#"),
                Queue("audit", FEEDS, "*.audited"),
                Queue("images", JOBS, "image"),
            ],
            "task_routes": [{"task_routes by name": {"queue": "images"}, "task_routes by p*": "feeds"}, acts.router],
        },
        pool="solo",
        workers=("celery,audit", "images,feeds"),
    ),
    "old": Site({"task_protocol": 1, "result_backend": "rpc://", "worker_max_tasks_per_child": 2, "enable_utc": False}),
}


class Scenario(NamedTuple):
    name: str
    #: Takes a ``play.Stage``, and returns the outcome.
    act: Callable
    #: The task's options.
    task: dict = {}
    #: Settings that only the sender has.
    sender: dict = {}
    #: The differences that it shows on purpose, and its outcome under them, if they change that.
    differs: tuple = ()
    here: object = None
    site: str = "defaults"
    #: The backlogs that are compared. On the broker backlog, a task that a limit holds back loses its place.
    backlogs: tuple = d.BACKLOGS


def at(site, *scenarios):
    return tuple(each._replace(site=site) for each in scenarios)


S = Scenario
RICH = [LONG_AGO, Decimal("1.10"), UUID(int=1).hex, b"bytes", "é\u2028😀", 2**70, -0.0, {"1": None}, (1, [2])]
RETRYING = {"autoretry_for": (KeyError,), "default_retry_delay": 0}

CALL_OPTIONS = (
    S("no options", call(1, "two")),
    S("no arguments", call()),
    S("rich arguments", call(*RICH)),
    S("long arguments", call("x" * 3000, list(range(400)))),
    S("arguments that cannot be serialized", caught(call({1j}))),
    S("arguments that do not fit", caught(lambda s: s.app.tasks["errback"].delay())),
    S("task_id", call(task_id="chosen id é")),
    S("task_id twice", acts.same_id_twice),
    S("countdown", acts.waits_for(0.3, countdown=0.3)),
    S("countdown of zero", call(countdown=0)),
    S("countdown below zero", call(countdown=-5)),
    S("eta in the past", call(eta=LONG_AGO)),
    S("eta without a zone", call(eta=LONG_AGO.replace(tzinfo=None))),
    S("eta in another zone", call(eta=LONG_AGO.astimezone(timezone(timedelta(hours=-7))))),
    S("eta as text", call(eta=LONG_AGO.isoformat())),
    S("expires in seconds", call(expires=600)),
    S("expires at a date", call(expires=FAR_AHEAD)),
    S("expires as text", call(expires=FAR_AHEAD.isoformat())),
    S("expired already", call(expires=LONG_AGO), differs=(d.REVOKED_REQUEST,)),
    S("expires before its eta", call(countdown=0.6, expires=0.5), differs=(d.REVOKED_REQUEST, d.LATE_RECEIPT)),
    S("priority", call(priority=6)),
    S("priority of zero", call(priority=0)),
    S("priority out of range", call(priority=200)),
    S("priority as text", call(priority="3")),
    S(
        "priority that is no number",
        caught(call(priority="high")),
        differs=(d.BAD_PRIORITY,),
        here={"raised": "InvalidTask"},
    ),
    S("order without priorities", in_order(None, None, None, None)),
    S("order by priority", in_order(9, 3, None, 6, 0, 3)),
    S("order within a priority step", in_order(2, 1, 0), differs=(d.TEN_PRIORITIES,), here=[2, 1, 0]),
    S("headers", call(headers={"mine": {"nested": [1, None]}, "when": LONG_AGO, "none": None})),
    S("headers inside the headers", call(headers={"headers": {"trace": "as Datadog sends it"}})),
    S("headers with Celery's names", call(headers={"shadow": "other", "origin": "elsewhere"})),
    S("an unknown option", call(colour="red")),
    S("shadow", call(shadow="other name")),
    S("argsrepr and kwargsrepr", call("secret", argsrepr="(hidden)", kwargsrepr="{hidden}")),
    S("serializer pickle", call(1, b"two", serializer="pickle")),
    S("serializer msgpack", call(1, b"two", serializer="msgpack")),
    S("serializer unknown", caught(call(serializer="none such"))),
    S("compression", call("x" * 100, compression="bzip2")),
    S("ignore_result", unstored(ignore_result=True)),
    S("time limits that are not reached", call(time_limit=600, soft_time_limit=500)),
    S("soft_time_limit", do("wait_for_gate", soft_time_limit=0.3)),
    S("soft_time_limit caught", do("catch_soft_limit", soft_time_limit=0.3)),
    S("delivery_mode", call(delivery_mode=1)),
    S("reply_to", call(reply_to="somewhere")),
    S("retry and retry_policy", call(retry=True, retry_policy={"max_retries": 1})),
    S("retry switched off", call(retry=False)),
    S("retries", call(retries=2)),
    S("root_id and parent_id", call(root_id="root", parent_id="parent")),
    S("producer", acts.with_own("producer")),
    S("connection", acts.with_own("connection")),
    S("send_task", lambda s: s.get(s.app.send_task(s.name, [1], countdown=0, priority=3))),
    S("send_task of an unknown name", lambda s: s.get(s.app.send_task("none such"))),
    S("apply", lambda s: s.task.apply([1], headers={"mine": 1}, priority=3).get()),
    S("a direct call", lambda s: s.task(1)),
)

TASK_OPTIONS = (
    S("failure", do("fail")),
    S("throws", do("fail"), {"throws": (KeyError,)}),
    S("hooks on success", call(), tasks.HOOKS),
    S("hooks on failure", do("fail"), tasks.HOOKS),
    S("hooks on retry", do("retry_once"), tasks.HOOKS),
    S("Request on success", call(), {"Request": tasks.NotingRequest}, differs=(d.ON_SUCCESS,)),
    S("Request on failure", do("fail"), {"Request": tasks.NotingRequest}, differs=(d.ON_SUCCESS,)),
    S("Request on retry", do("retry_once"), {"Request": tasks.NotingRequest}, differs=(d.ON_SUCCESS,)),
    S(
        "Request on a time-out",
        do("wait_for_gate"),
        {"Request": tasks.NotingRequest, "soft_time_limit": 0.3},
        differs=(d.ON_SUCCESS,),
    ),
    S("retry", do("retry_once", headers={"mine": 1}, priority=3, expires=600, time_limit=600, shadow="other")),
    S("retry with a countdown", do("retry_once", {"countdown": 0.2})),
    S("retry with other arguments", do("retry_once", {"args": [2], "kwargs": {}})),
    S("retry with other headers", do("retry_once", {"headers": {"new": 2}}, headers={"old": 1})),
    S("retry with a cause", do("retry_with_cause")),
    S("max_retries", do("retry_always"), {"max_retries": 2}),
    S("max_retries of zero", do("retry_always"), {"max_retries": 0}),
    S("autoretry_for", do("fail_once"), RETRYING),
    S("retry_kwargs", do("fail"), {**RETRYING, "retry_kwargs": {"max_retries": 1}}),
    S("dont_autoretry_for", do("fail"), {"autoretry_for": (Exception,), "dont_autoretry_for": (KeyError,)}),
    S("retry_backoff", do("fail_once"), {**RETRYING, "retry_backoff": 1, "retry_backoff_max": 0}),
    S("Ignore", unstored(do="ignore")),
    S("Reject", unstored(do="reject")),
    S("Reject with acks_late", unstored(do="reject"), {"acks_late": True}),
    S("Reject and requeue", do("requeue_once"), {"acks_late": True}),
    S("Reject and requeue without acks_late", unstored(do="requeue_once"), differs=(d.REQUEUE,)),
    S("acks_late", call(), {"acks_late": True}),
    S("acks_on_failure_or_timeout", do("fail"), {"acks_late": True, "acks_on_failure_or_timeout": False}),
    S("a task's ignore_result", unstored(), {"ignore_result": True}),
    S("a task's ignore_result overridden", unstored(ignore_result=False), {"ignore_result": True}),
    S("an ignored failure", unstored(do="fail"), {"ignore_result": True}),
    S("store_errors_even_if_ignored", unstored(do="fail"), {"ignore_result": True, "store_errors_even_if_ignored": 1}),
    S("track_started", do("read_state"), {"track_started": True}),
    S("update_state and send_event", do("report_progress")),
    S("send_events", unstored(), {"send_events": False}),
    S("resultrepr_maxsize", do("return_much"), {"resultrepr_maxsize": 20}),
    S("a result that cannot be serialized", do("return_unserializable")),
    S("typing", call(kwargs={"self": 1}), {"typing": False}),
    S("a task's sending options", call(1), {"priority": 6, "expires": 600, "serializer": "msgpack"}),
    S("a task's compression", call(1), {"compression": "gzip"}),
    S("shadow_name", call(), {"shadow_name": lambda *_: "computed"}),
    S("rate_limit", in_order(None, None, None), {"rate_limit": "50/s"}, backlogs=d.REDIS),
    S("a child", do("send_child", priority=3, headers={"mine": 1})),
    S("trail", do("send_child"), {"trail": False}),
    S("add_to_parent", do("send_child", {"add_to_parent": False})),
    S("a call inside a task", do("call_child")),
    S("get inside a task", do("wait_for_child")),
    S("time_limit", do("sleep"), {"time_limit": 0.5}),
    S("a child process dies", do("die_once"), differs=(d.DEATH,)),
)

CANVAS = (
    S("link", canvas(lambda t, e: t.s(1).set(link=[t.s(2), t.si(3)]))),
    S("link_error", canvas(lambda t, e: t.s(do="fail").on_error(e.s()))),
    S("link_error as a task", canvas(lambda t, e: t.s(do="fail").on_error(t.si("errback")))),
    S("chain", canvas(lambda t, e: t.s(1) | t.s(2).set(priority=3) | t.si(3))),
    S("chain with options", canvas(lambda t, e: t.s(1) | t.s(2), countdown=0.1, expires=600, headers={"mine": 1})),
    S("chain that fails", canvas(lambda t, e: chain(t.s(1), t.s(do="fail"), t.s(3)).on_error(e.s()))),
    S("chain with a retry", canvas(lambda t, e: t.s(do="retry_once") | t.s(2))),
    S(
        "chain that has expired",
        acts.expired_chain,
        differs=(d.REVOKED_REQUEST, d.REST_OF_CHAIN),
        here=["REVOKED", "REVOKED"],
    ),
    S("group", canvas(lambda t, e: group(t.s(1), t.s(2), t.s(3)))),
    S("group that is empty", canvas(lambda t, e: group([], app=t.app))),
    S("group from a generator", canvas(lambda t, e: group((t.s(each) for each in range(3)), app=t.app))),
    S("group with options", canvas(lambda t, e: group(t.s(1), t.s(2)), priority=3, headers={"mine": 1})),
    S("group that fails", canvas(lambda t, e: group(t.s(1), t.s(do="fail")))),
    S("chord", canvas(lambda t, e: chord([t.s(1), t.s(2)], t.s(3)))),
    S("chord with no header", canvas(lambda t, e: chord([], t.s(3), app=t.app))),
    S("chord that fails", canvas(lambda t, e: chord([t.s(1), t.s(do="fail")], t.s(3).on_error(e.s())))),
    S("chord with a retry", canvas(lambda t, e: chord([t.s(do="retry_once")], t.s(3)))),
    S("chord inside a chain", canvas(lambda t, e: t.s(1) | group(t.s(2), t.s(3)) | t.s(4) | t.s(5))),
    S("map", canvas(lambda t, e: t.map([1, 2]))),
    S("chunks", canvas(lambda t, e: t.chunks([(1,), (2,), (3,)], 2))),
    S("stamps", acts.stamped),
    S("replace", do("replace", headers={"mine": 1}, priority=3)),
    S("replace with a chain", do("replace_with_chain")),
    S("replace with a group", do("replace_with_group")),
    S("replace inside a chain", canvas(lambda t, e: t.s(do="replace") | t.s(2))),
)

CONTROL = (
    S("inspect active", acts.inspect_running("active")),
    S("inspect query_task", acts.inspect_running("query_task")),
    S("inspect reserved", acts.inspect_reserved, differs=(d.INSPECT,), here=0),
    S("inspect scheduled", acts.inspect_scheduled, differs=(d.INSPECT, d.LATE_RECEIPT), here=0),
    S("inspect revoked", acts.inspect_revoked),
    S("inspect stats", acts.inspect_total),
    S("revoke before the send", acts.revoke_first, differs=(d.REVOKED_REQUEST,)),
    S("revoke while it waits", acts.revoke_waiting, differs=(d.REVOKED_REQUEST, d.LATE_RECEIPT)),
    S("revoke while it runs", acts.revoke_running(terminate=False)),
    S("terminate", acts.revoke_running(terminate=True), differs=(d.REVOKED_REQUEST,)),
)

SENDERS_SETTINGS = (
    S("task_always_eager", call(1), sender={"task_always_eager": True}),
    S("task_always_eager with a retry", do("retry_once"), sender={"task_always_eager": True}),
    S("task_eager_propagates", caught(do("fail")), sender={"task_always_eager": True, "task_eager_propagates": True}),
    S("task_store_eager_result", call(1), sender={"task_always_eager": True, "task_store_eager_result": True}),
    S("task_ignore_result", unstored(), sender={"task_ignore_result": True}),
    S("task_send_sent_event", call(), sender={"task_send_sent_event": False}),
    S("task_publish_retry", call(), sender={"task_publish_retry": False}),
    S("task_default_delivery_mode", call(), sender={"task_default_delivery_mode": "transient"}),
    S("task_create_missing_queues", caught(call(queue="none such")), sender={"task_create_missing_queues": False}),
    S("task_repr_maxlevels", call([[[[[1]]]]]), sender={"task_repr_maxlevels": 1}),
    S("broker_pool_limit", call(), sender={"broker_pool_limit": None}),
)

WORKERS_SETTINGS = at(
    "changed",
    S("changed settings", call(1, {2})),
    S("task_track_started", do("read_state")),
    S("task_inherit_parent_priority", do("send_child", priority=6)),
    S("task_inherit_parent_priority in a chain", canvas(lambda t, e: t.s(1).set(priority=6) | t.s(2))),
    S("task_default_priority", in_order(6, None, 0)),
    S("task_annotations", do("retry_always")),
    S("task_store_errors_even_if_ignored", unstored(do="fail", ignore_result=True)),
    S(
        "task_allow_error_cb_on_chord_header",
        canvas(lambda t, e: chord([t.s(do="fail")], t.s()).on_error(e.s())),
        differs=(d.GROUP_SIGNALS,),
    ),
    S("timezone and a countdown", acts.waits_for(0.2, countdown=0.2, expires=600)),
    S("timezone and an eta without one", call(eta=LONG_AGO.replace(tzinfo=None))),
    S("timezone and expires without one", acts.expires_by_local_clock),
    S("accept_content", acts.refused_content, differs=(d.UNREADABLE,)),
    S("worker_direct", acts.to_one_worker),
    S("worker_direct and a retry", lambda s: acts.to_one_worker(s, do="retry_once")),
    S("worker_disable_rate_limits", in_order(None, None, None), {"rate_limit": "1/h"}),
    S("worker_deduplicate_successful_tasks", acts.same_id_twice),
    S("task_reject_on_worker_lost", do("die_once"), differs=(d.DEATH,)),
)

ROUTES = at(
    "routed",
    S("the default queue", call()),
    S("queue", call(queue="images")),
    S("queue as an object", call(queue=Queue("images", JOBS, "image"))),
    S("a task's queue", call(), {"queue": "images"}),
    S("a task's queue overridden", call(queue="celery"), {"queue": "images"}),
    S("task_routes by name", call()),
    S("task_routes by pattern", call()),
    S("task_routes by function", call("to images")),
    S("a direct exchange", call(exchange="jobs", routing_key="image")),
    S("a topic exchange", call(queue="feeds", routing_key="feed.import")),
    S("a topic exchange by name", call(exchange="feeds", routing_key="user.audited")),
    S(
        "a topic that two queues match",
        acts.runs_twice(queue="feeds", routing_key="feed.audited", ignore_result=True),
    ),
    S("a retry keeps its queue", do("retry_once", queue="images")),
    S("a retry to another queue", do("retry_elsewhere")),
    S("a child does not inherit the queue", do("send_child", queue="images")),
    S("a chain across queues", canvas(lambda t, e: t.s(1).set(queue="images") | t.s(2))),
)

OLD_WAYS = at(
    "old",
    S("protocol 1", call(1, headers={"mine": 1}, priority=3, time_limit=600), differs=(d.PROTOCOL_1,)),
    S("protocol 1 and a failure", do("fail"), differs=(d.PROTOCOL_1,)),
    S("protocol 1 and a retry", do("retry_once"), differs=(d.PROTOCOL_1,)),
    S("protocol 1 and a countdown", acts.waits_for(0.2, countdown=0.2, expires=600), differs=(d.PROTOCOL_1,)),
    S("protocol 1 and a chain", canvas(lambda t, e: t.s(1) | t.s(2)), differs=(d.PROTOCOL_1,)),
    S("protocol 1 and a group", canvas(lambda t, e: group(t.s(1), t.s(2))), differs=(d.PROTOCOL_1,)),
    S(
        "the rpc backend and an expired task",
        call(expires=LONG_AGO),
        sender={"task_protocol": 2},
        differs=(d.REVOKED_REQUEST,),
    ),
    S("the rpc backend and a chord", caught(canvas(lambda t, e: chord([t.s(1), t.s(2)], t.s())))),
)

SCENARIOS = (*CALL_OPTIONS, *TASK_OPTIONS, *CANVAS, *CONTROL, *SENDERS_SETTINGS, *WORKERS_SETTINGS, *ROUTES, *OLD_WAYS)
