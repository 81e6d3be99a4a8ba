"""What an application calls: sends, the limiter, and a slot processor's tick."""

import asyncio
from functools import partial

from celery import chain, chord, group

from .site import plainly

LARGE_BODY = "x" * 100_000


def send(task, site, *extra, duplicate=False, **options):
    tenant = site.new_tenant()
    if duplicate:
        site.near.app.tasks[task].delay(tenant, 0, *extra)
    return partial(site.far.app.tasks[task].apply_async, (tenant, 0, *extra), **options)


def send_canvas(make, task, keys, site):
    tenant = site.new_tenant()
    return make([site.far.app.tasks[task].si(tenant, key) for key in keys]).delay


def send_at_once(count, site):
    async def send_all():
        await asyncio.gather(*(site.far.bare.adelay("free-1", key) for key in range(count)))

    site.loop.run_until_complete(send_all())


def limit(method, rates, site):
    from celery_tenancy import RateLimiter

    return partial(getattr(RateLimiter(site.client, rates), method), "key")


def limit_at_once(count, site):
    from celery_tenancy import AsyncRateLimiter

    limiter = AsyncRateLimiter(site.async_client, "1000/s")

    async def acquire_all():
        await asyncio.gather(*map(limiter.acquire, range(count)))

    return lambda: site.loop.run_until_complete(acquire_all())


def tick(items, site):
    site.near_tenancy.reset_slots("digest")
    site.far.digest.items = items

    def run():
        site.far.digest.apply(throw=True)
        assert site.near_tenancy.slots()[0].cycle_number == 1

    return run


def with_callback(header):
    return chord(header, header[0].clone())


def rows(batch):
    found = {f"delay(), {task}": partial(send, task) for task in ("bare", "stored", "rated", "capped", "ordered")}
    for task in ("unique", "debounced"):
        found[f"delay(), {task}"] = partial(send, task)
        found[f"delay(), {task}, a duplicate"] = partial(send, task, duplicate=True)
    found["apply_async(), with a countdown"] = partial(send, "bare", countdown=60)
    found["delay(), 100 kB"] = lambda site: send("bare", site, LARGE_BODY)
    found["delay(), unique, a duplicate of 100 kB"] = lambda site: send("unique", site, LARGE_BODY, duplicate=True)
    for task in ("bare", "stored", "rated", "unique", "debounced", "ordered"):
        found[f"send a group of {batch}, {task}"] = partial(send_canvas, group, task, range(batch))
    found[f"send a group of {batch}, unique, all duplicates"] = partial(send_canvas, group, "unique", [0] * batch)
    found[f"send a chord of {batch}"] = partial(send_canvas, with_callback, "stored", range(batch))
    found["send a chain of 10"] = partial(send_canvas, chain, "stored", range(10))
    for count in (1, batch):
        found[f"adelay(), {count} at once"] = plainly(partial(send_at_once, count))
        found[f"AsyncRateLimiter.acquire(), {count} at once"] = partial(limit_at_once, count)
    for method in ("acquire", "check", "wait", "adjust", "reset"):
        found[f"RateLimiter.{method}()"] = partial(limit, method, "1000/s")
    found["RateLimiter.acquire(), 3 windows"] = partial(limit, "acquire", ["1000/s", "10000/m", "1000000/d"])
    for items in (10, 250 * batch):
        found[f"a slot of {items:,} items"] = partial(tick, items)
    return found
