from celery import shared_task

from celery_tenancy import TenantTask

from .models import Order


@shared_task(base=TenantTask, bind=True)
def ship(self, order_id):
    Order.objects.filter(pk=order_id, account=self.tenant).update(shipped_as=self.tenant.tier)


@shared_task(base=TenantTask, bind=True)
async def reship(self, order_id):
    await Order.objects.filter(pk=order_id, account=self.tenant).aupdate(shipped_as=f"{self.tenant.tier} again")
