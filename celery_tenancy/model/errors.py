"""Every exception that the package raises or a task may raise."""

from __future__ import annotations

from celery.exceptions import Ignore, ImproperlyConfigured
from kombu.exceptions import OperationalError


class TenancyError(Exception):
    """The base of the package's errors."""


class ConfigurationError(TenancyError, ImproperlyConfigured, ValueError):
    """A setting, rate, limit or task declaration is wrong."""


class InvalidTask(TenancyError, ValueError):
    """One call is wrong: its tenant, group, cost, priority or size."""


class InvalidTenant(InvalidTask):
    """A tenant id is unusable, or two sources name different tenants."""


class InvalidCheckpoint(TenancyError, ValueError):
    """A checkpoint is too large or cannot be serialized."""


class NotFound(TenancyError, LookupError, ValueError):
    """An operator named a tier, queue, task, limit or slot processor that does not exist."""


class StoreUnavailable(TenancyError, OperationalError):
    """Redis cannot be reached, or refused a command. It is Celery's ``OperationalError`` too."""


class ScriptError(TenancyError):
    """One of the package's scripts failed in Redis. That is a bug or damaged data, and not an outage."""


class FormatError(TenancyError):
    """The stored format stands in the way.

    Either a later release has moved the store to a format that this one cannot read, or an upgrade is under way. Then
    ``clear``, ``cancel_all``, ``finish_upgrade`` and a pause of a mixed scope raise it while old workers have work.
    """


class EnqueueRefused(TenancyError):
    """A send guard refused the send. Nothing was stored."""

    def __init__(self, message: str, tenant: str | None = None) -> None:
        super().__init__(message)
        self.tenant = tenant


class RateLimitError(EnqueueRefused):
    """The tenant is over its ``enqueue_limit``. ``retry_after`` is in seconds."""

    def __init__(self, message: str, tenant: str | None = None, retry_after: float = 0.0) -> None:
        super().__init__(message, tenant)
        self.retry_after = retry_after


class BacklogFull(EnqueueRefused):
    """The tenant has ``max_backlog`` tasks waiting."""


class Draining(EnqueueRefused):
    """The tenant, queue or task is being drained."""


class Interruption(Ignore):
    """Ends an attempt without a result. Celery's ``autoretry_for`` lets an ``Ignore`` through."""


class Aborted(Interruption):
    """The task's abort signal has fired."""

    def __init__(self, reason: str = "revoked") -> None:
        super().__init__(reason)
        self.reason = reason
