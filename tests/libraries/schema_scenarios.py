"""A project on django-tenants and tenant-schemas-celery."""

import django
from asgiref.sync import sync_to_async
from django.db import connection, transaction

django.setup()
from django_tenants.utils import schema_context  # noqa: E402
from tenant_schemas_celery.app import CeleryApp  # noqa: E402
from tenant_schemas_celery.task import TenantTask as SchemaTask  # noqa: E402

from celery_tenancy import Tenancy, TenantTask, tenant_context  # noqa: E402
from tests.harness.processes import PATIENCE  # noqa: E402
from tests.harness.scenarios import main, worker_of  # noqa: E402
from tests.libraries.schemas.models import Customer  # noqa: E402

app = CeleryApp()
app.config_from_object("django.conf:settings", namespace="CELERY")


def current_schema():
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        return cursor.fetchone()[0]


def where(self):
    return [current_schema(), self.tenant]


ours = app.task(name="ours", base=TenantTask, bind=True)(where)
combined = app.task(name="combined", base=type("Combined", (SchemaTask, TenantTask), {}), bind=True)(where)


@app.task(name="awaits", base=TenantTask, bind=True)
async def awaits(self):
    return await sync_to_async(where)(self)


@app.task(name="fans_out", base=TenantTask)
def fans_out():
    with schema_context("beta"):
        return ours.delay().id


def check_a_task_runs_in_its_schema_which_is_its_tenant():
    with connection.schema_editor() as editor:
        editor.create_model(Customer)
        editor.execute("CREATE SCHEMA acme; CREATE SCHEMA beta")
    Customer.objects.bulk_create([Customer(schema_name="acme"), Customer(schema_name="beta")])

    with transaction.atomic(), schema_context("acme"), tenant_context("at the call"):
        combined.apply_async_on_commit(task_id="on-commit")
    assert [each.id for each in Tenancy(app).tenants()] == ["at the call"]
    with worker_of("tests.libraries.schema_scenarios:app", "-c", 1):
        assert app.AsyncResult("on-commit").get(PATIENCE) == ["acme", "at the call"]
        for task in (ours, combined, awaits):
            assert task.delay().get(PATIENCE) == ["public", None]
            with schema_context("acme"):
                assert task.delay().get(PATIENCE) == task.apply().get() == ["acme", "acme"]
                assert task.apply_async(tenant="named").get(PATIENCE) == ["acme", "named"]
        for sender in ("public", "acme"):
            with schema_context(sender):
                assert app.AsyncResult(fans_out.delay().get(PATIENCE)).get(PATIENCE) == ["beta", "beta"]


main(globals())
