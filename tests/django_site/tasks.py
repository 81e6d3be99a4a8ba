import os

from celery import current_app, shared_task

from celery_tenancy import SlotProcessor, TenantTask
from tests.harness.history import record


@shared_task(base=TenantTask, bind=True)
def greet(self, label):
    record(os.environ["SITE_HISTORY"], "greet", label=label, tenant=self.tenant, tier=self.tenant.tier)


class Sweep(SlotProcessor):
    cycle, every, run_once = 0.4, 0.1, True

    def fetch(self, slot):
        return [slot.index]

    def process(self, item, slot):
        record(os.environ["SITE_HISTORY"], "item", item=item)


current_app.register_task(Sweep())
