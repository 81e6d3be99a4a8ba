"""The app, which has a task for each scenario. The sides differ only in the tasks' base class."""

import os
import sys

from celery import Celery, Task, current_app, signals

from tests.harness.fleet import configured_app

from . import tasks
from .table import SCENARIOS, SITES

SIGNALS = (
    *("before_task_publish", "after_task_publish", "task_received", "task_prerun", "task_postrun", "task_success"),
    *("task_retry", "task_failure", "task_internal_error", "task_revoked", "task_rejected", "task_unknown"),
)


def has_package():
    return "celery_tenancy" in sys.modules


def base_class(side, has_tenant):
    if side == "plain":
        return Task
    from celery_tenancy import TenantTask

    return type("Base", (TenantTask,), {"tenant_key": staticmethod(lambda *_, **__: "acme")} if has_tenant else {})


def make_app(config):
    side, site = config["side"], SITES[config["site"]]
    app = Celery("differential", set_as_current=False)
    app.conf.update(task_send_sent_event=True, worker_send_task_events=True, result_extended=True, worker_lost_wait=0.1)
    app.conf.update({**config, **site.settings, **config.get("changes", {})})
    if side != "plain":
        app.conf.update(tenancy_backlog=side, tenancy_tiers={"free": {}, "pro": {"weight": 5}})
    common = {"base": base_class(side, site.has_tenant), "bind": True, "shared": False}
    app.task(name="fence", ignore_result=True, **common)(tasks.fence)
    app.task(name="errback", **{**common, "bind": False})(tasks.errback)
    for scenario in SCENARIOS:
        if scenario.site == config["site"]:
            app.task(name=scenario.name, **common, **scenario.task)(tasks.body)
    return app


def _receiver(name):
    def receive(signal, sender=None, **fields):
        if request := fields.get("request"):
            fields["request"] = {key: getattr(request, key, None) for key in ("id", "args", "kwargs", "delivery_info")}
        known = fields.get("headers") or {}, fields.get("body") if isinstance(fields.get("body"), dict) else {}
        task_id = fields.get("task_id") or fields.get("id") or known[0].get("id") or known[1].get("id")
        task_id = task_id or (request.id if request else None)
        if not task_id:
            task_id = fields["message"].headers["id"] if "message" in fields else sender.request.id
        if task_id.startswith(tasks.FENCE):
            return
        for bulky in {"einfo", "traceback", "message"} & set(fields):
            fields[bulky] = fields[bulky] is not None
        if fields.get("declare"):
            fields["declare"] = [each.name for each in fields["declare"]]
        sender = sender if isinstance(sender, (str, Task)) else type(sender).__name__
        place = _PLACE if os.getpid() == _MAIN else f"a child of {_PLACE}"
        tasks.note(current_app, "signal", id=task_id, name=name, place=place, fields={"sender": sender, **fields})

    return receive


_MAIN, _PLACE = os.getpid(), sys.argv[1] if __name__ == "__main__" else "the sender"
for _name in SIGNALS:
    getattr(signals, _name).connect(_receiver(_name), weak=False)
signals.worker_ready.connect(lambda sender, **_: tasks.note(sender.app, "ready", has_package=has_package()), weak=False)

app = configured_app(make_app)

# The ``celery`` command would import the package on the plain side too, for its subcommand.
if __name__ == "__main__":
    hostname, queues, pool = sys.argv[1:]
    app.set_current()
    alone = {"without_mingle": True, "without_gossip": True}
    app.Worker(hostname=hostname, queues=queues, pool_cls=pool, concurrency=1, loglevel="WARNING", **alone).start()
