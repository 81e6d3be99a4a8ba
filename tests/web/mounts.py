"""The dashboard under /ops/tenancy in each framework. A cookie stands in for signing in."""

import contextlib
import socket
import sys
import threading
from types import ModuleType, SimpleNamespace

from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import make_server

from celery_tenancy.web import dashboard
from tests.harness.processes import until

from .conftest import OPERATOR

PATH = "/ops/tenancy"


@contextlib.contextmanager
def serve_wsgi(site):
    server = make_server("127.0.0.1", 0, site, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


@contextlib.contextmanager
def serve_asgi(site):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(site, lifespan="off", log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started, "uvicorn")
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def authorize(request):
    return OPERATOR if request.cookies.get("role") == "admin" else None


def in_flask(app):
    from flask import Flask

    host = Flask("host")
    host.wsgi_app = DispatcherMiddleware(host.wsgi_app, {PATH: dashboard(app, authorize=authorize)})
    return serve_wsgi(host)


def in_fastapi(app):
    from fastapi import FastAPI

    host = FastAPI()
    host.mount(PATH, dashboard(app, authorize=authorize).asgi)
    return serve_asgi(host)


def sign_in(get_response):
    def middleware(request):
        is_admin = request.COOKIES.get("role") == "admin"
        request.user = SimpleNamespace(is_active=True, is_superuser=is_admin, get_username=lambda: "ann")
        return get_response(request)

    return middleware


def configure_django(app):
    import django
    from django.conf import settings
    from django.urls import clear_url_caches, include, path

    if not settings.configured:
        middleware = ["django.middleware.csrf.CsrfViewMiddleware", f"{__name__}.sign_in"]
        settings.configure(ROOT_URLCONF="host_urls", ALLOWED_HOSTS=["127.0.0.1"], MIDDLEWARE=middleware, SECRET_KEY="x")
        django.setup()
    sys.modules["host_urls"] = urls = ModuleType("host_urls")
    urls.urlpatterns = [path(f"{PATH[1:]}/", include("celery_tenancy.django.urls"), {"app": app})]
    clear_url_caches()


def in_django(app):
    from django.core.handlers.wsgi import WSGIHandler

    configure_django(app)
    return serve_wsgi(WSGIHandler())


def in_django_asgi(app):
    from django.core.handlers.asgi import ASGIHandler

    configure_django(app)
    return serve_asgi(ASGIHandler())


MOUNTS = [in_flask, in_fastapi, in_django, in_django_asgi]
