"""The example project, on PostgreSQL."""

import asyncio
import contextlib
import subprocess
import sys

import django
import psycopg
import pytest
from celery import shared_task
from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connection, transaction
from django.test import AsyncClient, Client
from shop import app

from celery_tenancy import BacklogFull, Tenancy, TenantTask, tenant_context
from tests.harness.processes import PATIENCE, celery_command, until
from tests.harness.scenarios import main, worker_of

django.setup()
from shop.accounts import plan_of  # noqa: E402
from shop.models import Account, Order  # noqa: E402
from shop.tasks import reship, ship  # noqa: E402

settings.ALLOWED_HOSTS = ["testserver"]
settings.CELERY_RESULT_BACKEND = settings.CELERY_BROKER_URL
if __name__ == "__main__":
    call_command("migrate", verbosity=0)


def tier_of_waiting(account):
    """As Redis has it. Asking about the tenant itself could ask the resolver."""
    return {each.id: each.tier for each in Tenancy(app).tenants()}[str(account.pk)]


def drop_connections():
    with psycopg.connect() as admin:
        admin.execute(
            "SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )


def check_the_example():
    account = Account.objects.create()
    headers, client = {"X-Api-Key": account.api_key}, Client()
    assert client.post("/orders").status_code == 401
    assert [client.post("/orders", headers=headers).status_code for _ in range(4)] == [201, 201, 201, 429]
    assert Order.objects.count() == 3
    assert tier_of_waiting(account) == "free"

    account.plan = "enterprise"
    account.save()
    assert tier_of_waiting(account) == "enterprise"
    order = client.post("/orders", headers=headers).json()["order"]
    with worker_of("shop", "-c", 2):
        until(lambda: Order.objects.filter(shipped_as="enterprise").count() == 4, "the orders to be shipped")
        assert asyncio.run(AsyncClient().post(f"/orders/{order}/repeat", headers=headers)).status_code == 202
        until(lambda: Order.objects.get(pk=order).shipped_as == "enterprise again", "the repeat")


def check_a_failing_resolver_leaves_the_transaction_whole():
    account = Account.objects.create(plan="enterprise")
    with transaction.atomic():
        connection.cursor().execute("SET LOCAL lock_timeout = '20ms'")
        with psycopg.connect() as other:
            other.execute("LOCK shop_account")
            order = Order.objects.create(account=account)
            result = ship.apply_async([order.pk], tenant=account.pk)
    assert Order.objects.filter(pk=order.pk).exists()
    assert Tenancy(app).status(result.id).state == "PENDING"


def check_a_transaction_that_dies_in_the_resolver_raises():
    def resolver(account_id):
        drop_connections()
        return plan_of(account_id)

    settings.CELERY_TENANCY_TIER_RESOLVER = resolver
    account = Account.objects.create()
    with pytest.raises(OperationalError), transaction.atomic():
        ship.apply_async([Order.objects.create(account=account).pk], tenant=account.pk)
    assert not Tenancy(app).tenants()


def check_a_tenant_made_in_the_open_transaction_gets_its_tier():
    with transaction.atomic():
        account = Account.objects.create(plan="enterprise")
        ship.apply_async([1], tenant=account.pk)
    assert tier_of_waiting(account) == "enterprise"


def check_so_it_does_with_an_async_resolver():
    async def resolver(account_id):
        return (await Account.objects.aget(pk=account_id)).plan

    settings.CELERY_TENANCY_TIER_RESOLVER = resolver
    check_a_tenant_made_in_the_open_transaction_gets_its_tier()
    check_an_async_view_gets_the_tier()


def check_an_async_view_gets_the_tier():
    blocking, awaiting = (Account.objects.create(plan="enterprise") for _ in range(2))

    async def view():
        for _ in range(5):
            ship.apply_async([1], tenant=blocking.pk)
            await ship.aapply_async([1], tenant=awaiting.pk)

    asyncio.run(view())
    assert tier_of_waiting(blocking) == tier_of_waiting(awaiting) == "enterprise"


def check_dropped_connections_demote_nobody():
    def adopted_order():
        order = Order.objects.create(account=Account.objects.create(plan="enterprise"))
        send = "import celery, sys; celery.Celery(broker=sys.argv[1], fixups=[]).send_task('shop.tasks.ship', {})"
        call = f"[{order.pk}], headers={{'tenant': {order.account_id}}}"
        subprocess.run([sys.executable, "-c", send.format(call), app.conf.broker_url], check=True)
        return order

    def shipped_as(order):
        return until(lambda: Order.objects.get(pk=order.pk).shipped_as, "the order to be shipped")

    account = Account.objects.create(plan="enterprise")
    drop_connections()
    ship.apply_async([0], tenant=account.pk)
    assert tier_of_waiting(account) == "enterprise"

    with worker_of("shop", "-P", "threads", "-c", 1):
        for _ in range(2):
            assert shipped_as(adopted_order()) == "enterprise"
            order = Order.objects.create(account=account)
            reship.apply_async([order.pk], tenant=account.pk)
            assert shipped_as(order) == "enterprise again"
            drop_connections()
            connection.close()


def check_the_command_line_asks_about_an_idle_tenant():
    account = Account.objects.create(plan="enterprise")
    for words in (["status", "--tenant", account.pk], ["refresh-tier", account.pk]):
        done = subprocess.run(celery_command("shop", "tenancy", *map(str, words)), capture_output=True, text=True)
        assert "enterprise" in done.stdout, (words, done)
    # Celery's own commands do not set Django up, and the resolver's module imports models.
    subprocess.run(celery_command("shop", "purge", "-f"), check=True)


def check_delay_on_commit_refuses_at_the_call_and_never_at_the_commit():
    account, later_hooks = Account.objects.create(), []
    with tenant_context(account.pk), transaction.atomic():
        with pytest.raises(TypeError):
            ship.delay_on_commit()
        with contextlib.suppress(KeyError), transaction.atomic():
            ship.delay_on_commit(1)
            raise KeyError
        for _ in range(3):
            ship.delay_on_commit(1)
        with pytest.raises(BacklogFull):
            ship.delay_on_commit(1)
        ship.delay(1)
        transaction.on_commit(lambda: later_hooks.append("ran"))
    assert later_hooks
    assert Tenancy(app).tenant(account.pk).waiting == 4


pools = []


@shared_task(base=TenantTask, name="backend_pid")
async def backend_pid():
    import asyncpg

    if not pools:
        pools.append(await asyncpg.create_pool(min_size=1, max_size=1))
    return await pools[0].fetchval("SELECT pg_backend_pid()")


def check_an_asyncpg_pool_lasts_from_task_to_task():
    with worker_of("tests.libraries.shop_scenarios:app", "-P", "threads"):
        assert len({backend_pid.delay().get(PATIENCE) for _ in range(3)}) == 1


main(globals())
