"""The middleware, with no database."""

import asyncio

import django
import pytest
from django.conf import settings
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, override_settings
from django.urls import path
from django.utils.asyncio import async_unsafe

from celery_tenancy import ConfigurationError, InvalidTenant, current_tenant
from tests.harness.scenarios import main


@async_unsafe
def account_of(request):
    return request.GET.get("account")


async def async_account_of(request):
    return request.GET.get("account")


def view(request):
    return HttpResponse(str(current_tenant()))


async def async_view(request):
    await asyncio.sleep(0.01)
    return view(request)


def stream(request):
    return StreamingHttpResponse(str(current_tenant()) for _ in range(2))


async def async_stream(request):
    async def chunks():
        yield str(current_tenant())

    return StreamingHttpResponse(chunks())


urlpatterns = [path(each.__name__, each) for each in (view, async_view, stream, async_stream)]


def check_the_middleware():
    settings.configure(
        ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], MIDDLEWARE=["celery_tenancy.django.TenantMiddleware"]
    )
    django.setup()

    async def under_asgi():
        client = AsyncClient()
        for url in ("/view", "/async_view"):
            responses = await asyncio.gather(*(client.get(url, {"account": name}) for name in "abc"), client.get(url))
            assert [each.content for each in responses] == [b"a", b"b", b"c", b"None"]
        assert [chunk async for chunk in await client.get("/async_stream?account=a")] == [b"a"]

    for function in (f" {__name__}:account_of", async_account_of):
        with override_settings(CELERY_TENANCY_REQUEST_TENANT=function):
            client = Client()
            assert client.get("/view?account=a").content == client.get("/async_view?account=a").content == b"a"
            assert list(client.get("/stream?account=a")) == [b"a", b"a"]
            assert client.get("/view").content == b"None"
            assert current_tenant() is None
            with pytest.raises(InvalidTenant, match="CELERY_TENANCY_REQUEST_TENANT"):
                client.get("/view?account=")
            asyncio.run(under_asgi())

    for wrong in (None, "nowhere:account_of", 3):
        with override_settings(CELERY_TENANCY_REQUEST_TENANT=wrong), pytest.raises(ConfigurationError):
            Client().get("/view")


main(globals())
