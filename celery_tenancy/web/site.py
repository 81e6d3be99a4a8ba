"""The dashboard as a WSGI and an ASGI app."""

from __future__ import annotations

import logging
import string
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any
from urllib.parse import quote

from a2wsgi import WSGIMiddleware
from flask import Flask, Response, g, render_template, request
from werkzeug.exceptions import Forbidden

from ..model.errors import ConfigurationError
from ..model.text import brief
from . import formats, inputs, security
from .access import Access, Authorize
from .actions import actions
from .operations import SWITCHES
from .pages import pages
from .problems import explain
from .visitor import Visitor

logger = logging.getLogger(__name__)

LARGEST_FORM = 64 * 1024


class Dashboard:
    def __init__(self, app: Any, authorize: Authorize | None) -> None:
        if authorize is not None and not callable(authorize):
            raise ConfigurationError(f"authorize must be a function of the request, not {brief(authorize)}.")
        self._app, self._authorize = app, authorize
        # Not before the first request, as the project may still be being imported.
        self._import_tasks = cache(lambda: app.loader.import_default_modules())
        self.flask = flask = Flask(__name__)
        flask.config["MAX_CONTENT_LENGTH"] = LARGEST_FORM
        flask.jinja_options = {"finalize": formats.as_text, "trim_blocks": True, "lstrip_blocks": True}
        flask.jinja_env.filters.update(formats.FILTERS)
        flask.jinja_env.globals.update(here=inputs.here, back=inputs.back, switches=SWITCHES)
        flask.before_request(self._admit)
        flask.before_request(security.refuse_cross_site_writes)
        flask.after_request(security.add_headers)
        flask.register_error_handler(Exception, self._show_problem)
        flask.register_blueprint(pages)
        flask.register_blueprint(actions)

    def __call__(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        # A mount's own address, without the last slash, is the overview too.
        path = environ.get("PATH_INFO") or "/"
        # Werkzeug raises on a raw byte that is not UTF-8, but reads it once it is quoted.
        query = quote(environ.get("QUERY_STRING", ""), string.punctuation, "latin-1")
        return self.flask({**environ, "PATH_INFO": path, "QUERY_STRING": query}, start_response)

    @cached_property
    def asgi(self) -> Any:
        """The same site, for FastAPI and Starlette to mount."""
        return WSGIMiddleware(self)

    def _admit(self) -> None:
        # The style sheet and the script hold no data, and a refusal is styled too.
        if request.endpoint == "static":
            return
        if self._authorize is None:
            raise Forbidden("The dashboard is closed. Give dashboard() an authorize function to open it.")
        access = self._authorize(request)
        if access is None:
            raise Forbidden("You do not have access to this dashboard. You may need to sign in.")
        if not isinstance(access, Access):
            raise ConfigurationError(f"authorize must return an Access or None, not {brief(access)}.")
        self._import_tasks()
        g.visitor = Visitor(self._app, access)

    def _show_problem(self, error: Exception) -> Response:
        problem = explain(error, g.get("visitor"))
        if problem.status == 500:
            logger.error("The dashboard could not answer a request.", exc_info=error)
        return Response(render_template("problem.html", problem=problem), problem.status)


def dashboard(app: Any, *, authorize: Authorize | None = None) -> Dashboard:
    """A WSGI app. ``authorize(request)`` returns an ``Access``, or None to refuse. Without it, all are refused."""
    return Dashboard(app, authorize)
