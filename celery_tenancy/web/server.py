"""The dashboard on a server of its own, for whoever has its token."""

from __future__ import annotations

import hmac
import secrets
import socket
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from flask import Request
from waitress.server import create_server
from werkzeug.exceptions import BadRequest, abort
from werkzeug.utils import redirect

from ..surfaces.operator import local_user
from .access import ALL_TENANTS, Access
from .site import dashboard

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _bare(host: str) -> str | None:
    """Without a port, and in lower case."""
    try:
        return urlsplit(f"//{host.strip()}").hostname
    except ValueError:
        return None


class Server:
    def __init__(
        self, app: Any, host: str, port: int, *, names: Iterable[str] = (), write: bool = True, arguments: bool = True
    ) -> None:
        self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = self._socket.getsockname()[1]
        self._names = {*LOOPBACK, host.lower(), *filter(None, map(_bare, names))}
        # Browsers share a host's cookies between its ports.
        self._token, self._cookie = secrets.token_urlsafe(24), f"tenancy_token_{port}"
        self._access = Access(user=f"{local_user()} (web)", tenant=ALL_TENANTS, write=write, arguments=arguments)
        self.site = dashboard(app, authorize=self._authorize)
        shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host) or (f"[{host}]" if ":" in host else host)
        self.url = f"http://{shown}:{port}/?token={self._token}"

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(), self._token.encode())

    def _authorize(self, request: Request) -> Access | None:
        # Another site can point its own name at this address, but cannot change the name that the browser sends.
        if _bare(request.headers.get("Host", "")) not in self._names:
            raise BadRequest("The dashboard does not answer to this host name. Start it with --allow-host NAME.")
        if request.method == "GET" and self._is_token(request.args.get("token", "")):
            # The token moves to a cookie, so that addresses can be shared without it.
            moved = redirect("/", 303)
            moved.set_cookie(self._cookie, self._token, httponly=True, samesite="Lax")
            abort(moved)
        if not self._is_token(request.cookies.get(self._cookie, "")):
            abort(403, "Open the address, with its token, that `celery tenancy web` printed when it started.")
        return self._access

    def run(self) -> None:
        create_server(self.site, sockets=[self._socket], threads=8).run()
