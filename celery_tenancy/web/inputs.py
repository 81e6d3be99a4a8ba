"""Reading a request. What names a tenant or a task travels in the URL, as browsers rewrite line ends in a form."""

from __future__ import annotations

from urllib.parse import parse_qsl, urlencode

from flask import request, url_for
from werkzeug.exceptions import BadRequest

SCOPE = ("tenant", "queue", "task")
FAILURE_FILTERS = (*SCOPE, "error", "since")
MOST_IDS = 200
PAGES = ("", "tenants", "tenant", "tasks", "task", "failures", "queues", "limits", "slots", "log")


def given(*names: str) -> dict[str, str]:
    """Those that are not blank. Spaces around a tenant's id are part of it."""
    values = {name: request.values.get(name, "") for name in names}
    return {name: value if name == "tenant" else value.strip() for name, value in values.items() if value.strip()}


def needed(name: str) -> str:
    if not (value := request.values.get(name, "")).strip():
        raise BadRequest(f"The {name} is missing.")
    return value


def task_ids() -> list[str]:
    ids = list(dict.fromkeys(filter(None, request.values.getlist("id"))))
    if not 0 < len(ids) <= MOST_IDS:
        raise BadRequest(f"Select from 1 to {MOST_IDS} tasks first.")
    return ids


def here() -> str:
    """This page, for ``back``."""
    query = urlencode([(name, value) for name, value in request.args.items() if name != "done"])
    return request.path[1:] + (f"?{query}" if query else "")


def back(**more: str) -> str:
    """The address of the page from which an action was begun. It never leads out of the dashboard."""
    page, _, query = request.args.get("back", "").partition("?")
    query = urlencode([*parse_qsl(query), *more.items()])
    return url_for("pages.overview") + (page if page in PAGES else "") + (f"?{query}" if query else "")
