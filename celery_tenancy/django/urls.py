"""The dashboard, for ``include``. ``path`` may pass it an ``authorize`` function and a Celery ``app``."""

from __future__ import annotations

import io
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from celery.app import app_or_default
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt
from werkzeug.wrappers import Response

from ..web import ALL_TENANTS, Access, Dashboard
from ..web.access import Authorize

REQUEST = "celery_tenancy.django_request"


def superusers(request: Any) -> Access | None:
    user = getattr(request, "user", None)
    if user and user.is_active and getattr(user, "is_superuser", False):
        return Access(user=user.get_username(), tenant=ALL_TENANTS, write=True, arguments=True)
    return None


@cache
def _site(app: Any, authorize: Authorize) -> Dashboard:
    return Dashboard(app, lambda request: authorize(request.environ[REQUEST]))


def _environ(request: Any, page: str) -> dict[str, Any]:
    return {
        **{name: value for name, value in request.META.items() if isinstance(value, str)},
        "SCRIPT_NAME": request.path.removesuffix(page).rstrip("/").encode().decode("latin-1"),
        "PATH_INFO": f"/{page}".encode().decode("latin-1"),
        # Under ASGI, Django has decoded it.
        "QUERY_STRING": request.GET.urlencode(),
        "HTTP_HOST": request.get_host(),
        "CONTENT_LENGTH": str(len(request.body)),
        "wsgi.input": io.BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
        REQUEST: request,
    }


async def _as_they_come(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await sync_to_async(lambda: next(chunks, b""), thread_sensitive=False)():
        yield chunk


def serve(request: Any, page: str, authorize: Authorize = superusers, app: Any = None) -> Any:
    app = app or app_or_default()
    answer = Response.from_app(_site(app, authorize), _environ(request, page))
    options: dict[str, Any] = {"status": answer.status_code, "headers": dict(answer.headers)}
    if answer.content_length is not None:
        with answer:
            return HttpResponse(answer.get_data(), **options)
    chunks = answer.iter_encoded()
    return StreamingHttpResponse(_as_they_come(chunks) if isinstance(request, ASGIRequest) else chunks, **options)


app_name = "celery_tenancy"
# The dashboard makes its own check against cross-site requests.
urlpatterns = [
    re_path(r"^$", csrf_exempt(serve), {"page": ""}, name="dashboard"),
    re_path(r"^(?P<page>.+)$", csrf_exempt(serve)),
]
