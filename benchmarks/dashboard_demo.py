"""The dashboard on a lively fleet of its own: ``tox -e dashboard``."""

import contextlib
import itertools
import random
import signal
import time

import click

from celery_tenancy import EnqueueRefused, Tenancy

from .fleets import fleet_of, send_all, start_worker
from .projects.lively import PLANS

#: Webhooks a second for a tenant of each tier.
PACE = {"free": 0.5, "pro": 2, "enterprise": 4}
FLOOD_EVERY = 150


def send_for_a_second(fleet, second):
    orders = (f"order-{random.randrange(10_000)}" for _ in itertools.count())
    for account, tier in PLANS.items():
        for _ in range(round(random.uniform(0, 2 * PACE[tier]))):
            fleet.deliver_webhook.delay(account, next(orders))
    if second % FLOOD_EVERY == 0:
        send_all(fleet.deliver_webhook, [("bulk-mailer", next(orders)) for _ in range(1800)])
    if second % 90 == 20:
        send_all(fleet.summarize, [("initech", random.randrange(500, 2500)) for _ in range(55)])
    if second % 40 == 0:
        send_all(fleet.export_report, [(random.choice(["acme", "contoso"]), 20) for _ in range(4)])
        fleet.deliver_webhook.apply_async(("northwind", next(orders)), countdown=120)


@click.command()
@click.option("--port", default=0, help="By default, a free one.")
def main(port):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with fleet_of("benchmarks.projects.lively") as fleet, contextlib.suppress(KeyboardInterrupt):
        # Or doctor would rightly warn about it.
        fleet.redis.client.config_set("appendonly", "yes")
        web = fleet.start("web", "tenancy", "web", "--port", port)
        fleet.beat()
        start_worker(fleet, "-Q", "reports", size=2, wait=False)
        start_worker(fleet, size=8)
        Tenancy(fleet.app, user="demo").override("hooli", rate_limit="20/m", ttl="2h")
        web.wait_for_log("token=")
        click.echo(f"{web.log().strip()}\nPress Ctrl-C to stop.")
        for second in itertools.count():
            with contextlib.suppress(EnqueueRefused):
                send_for_a_second(fleet, second)
            time.sleep(1)


if __name__ == "__main__":
    main()
