"""The tenant of a request."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from celery import current_app
from django.conf import settings

from ..app.extension import extension_of
from ..model.errors import ConfigurationError
from ..model.settings import imported_function
from ..model.tenants import tenant_context, tenant_id

SETTING = "CELERY_TENANCY_REQUEST_TENANT"


def _configured_function() -> Callable[[Any], Any]:
    given = getattr(settings, SETTING, None) or extension_of(current_app).settings.request_tenant
    if not given:
        raise ConfigurationError(f"TenantMiddleware needs {SETTING}: a function from a request to its tenant's id.")
    return imported_function(SETTING, given)


class TenantMiddleware:
    """The tasks that a view sends belong to the request's tenant, unless they name their own."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response, self._is_async = get_response, iscoroutinefunction(get_response)
        self._tenant_of = function = _configured_function()
        if self._is_async:
            markcoroutinefunction(self)
        if self._is_async != inspect.iscoroutinefunction(function):
            # Reading request.user makes a query, which Django refuses on the loop.
            self._tenant_of = sync_to_async(function) if self._is_async else async_to_sync(function)

    def __call__(self, request: Any) -> Any:
        if self._is_async:
            return self._call_async(request)
        with tenant_context(_checked(self._tenant_of(request))) as tenant:
            return _streaming_as(tenant, self._get_response(request))

    async def _call_async(self, request: Any) -> Any:
        with tenant_context(_checked(await self._tenant_of(request))) as tenant:
            return _streaming_as(tenant, await self._get_response(request))


def _checked(tenant: object) -> str | None:
    return None if tenant is None else tenant_id(tenant, f"What {SETTING} returned")


def _streaming_as(tenant: str | None, response: Any) -> Any:
    """A streaming response's generator runs after the middleware has returned."""
    if tenant and response.streaming and getattr(response, "file_to_stream", None) is None:
        wrap = _async_chunks if response.is_async else _chunks
        response.streaming_content = wrap(tenant, response.streaming_content)
    return response


def _chunks(tenant: str, content: Any) -> Iterator[bytes]:
    with contextlib.suppress(StopIteration):
        while True:
            with tenant_context(tenant):
                chunk = next(content)
            yield chunk


async def _async_chunks(tenant: str, content: Any) -> AsyncIterator[bytes]:
    with contextlib.suppress(StopAsyncIteration):
        while True:
            with tenant_context(tenant):
                chunk = await anext(content)
            yield chunk
