"""What a visitor is told about an error."""

from __future__ import annotations

from typing import NamedTuple

from kombu.exceptions import OperationalError
from redis.exceptions import RedisError
from werkzeug.exceptions import HTTPException

from ..model.errors import ConfigurationError, InvalidTask, NotFound, TenancyError
from ..surfaces.operator import without_passwords
from .visitor import Visitor

UNAVAILABLE = 503


class Problem(NamedTuple):
    status: int
    title: str
    text: str


def explain(error: Exception, who: Visitor | None) -> Problem:
    """Only operators are told about servers."""
    if isinstance(error, HTTPException):
        return Problem(error.code or 500, error.name, error.description or "")
    text = without_passwords(error)
    is_operator = who is not None and who.is_operator
    if isinstance(error, (OperationalError, RedisError)):
        return Problem(UNAVAILABLE, "Redis is away", text if is_operator else "The task store cannot be reached.")
    if is_operator and isinstance(error, NotFound):
        return Problem(404, "Not Found", text)
    if who and isinstance(error, (ConfigurationError, InvalidTask)):
        return Problem(400, "That cannot be used", text)
    if is_operator and isinstance(error, TenancyError):
        return Problem(409, "That cannot be done", text)
    return Problem(500, "Something went wrong", "The server's log has the cause.")
