"""Each line that ends in "wrong" must be reported by a type checker, and no other."""

from celery import Celery, shared_task

from celery_tenancy import AbortableTask, TenantTask, tenant_task

app = Celery()


@tenant_task(tenant_key="account")
def deliver(account: str, pages: int = 1) -> int:
    return pages


@tenant_task(app, bind=True, base=AbortableTask)
async def crawl(self: AbortableTask, url: str) -> str:
    async with self.abort_signal.scope():
        await self.acheckpoint(url)
    return url


@shared_task(base=TenantTask, bind=True)
def unchecked(self: TenantTask, account: str) -> str | None:
    return self.tenant and self.tenant.tier


async def view() -> None:
    count: int = deliver.delay("acme", pages=2).get() + deliver("acme")
    text: str = (await crawl.adelay("url")).get() + await crawl("url")
    deliver.apply_async(("acme", count), tenant=text, guard=False)
    (deliver.si("acme") | deliver.s()).delay()
    unchecked.delay("acme")

    deliver.delay(1)  # wrong
    deliver.delay()  # wrong
    deliver.delay("acme", page=2)  # wrong
    deliver.delay_on_commit("acme", "2")  # wrong
    deliver.si(None)  # wrong
    crawl.delay(1)  # wrong
    await crawl.adelay("url", "another")  # wrong
    text = deliver.delay("acme").get()  # wrong
    count = crawl.delay("url").get()  # wrong
