"""What keeps other sites from using a visitor's browser against the dashboard."""

from __future__ import annotations

from flask import Response, request
from werkzeug.exceptions import Forbidden

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    # With no-referrer, browsers would send a form with an Origin of null.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def add_headers(response: Response) -> Response:
    response.headers.update(HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def refuse_cross_site_writes() -> None:
    """A page cannot forge either header. Browsers send the first only over HTTPS and to localhost."""
    if request.method in ("GET", "HEAD"):
        return
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin", "")
    # Behind a proxy that ends TLS, a request that the browser made over HTTPS arrives over HTTP.
    if not (
        site == "same-origin" if site else origin in (f"{request.scheme}://{request.host}", f"https://{request.host}")
    ):
        raise Forbidden("This request did not come from the dashboard's own pages, so nothing was changed.")
