"""Fair tenant queues, fleet-wide limits, abort signals and slot processors for Celery."""

from . import signals
from .integration import hooks as _hooks
from .integration.abort import AbortSignal
from .integration.context import current_tenant, tenant_context
from .integration.slots import SlotProcessor
from .integration.tasks import AbortableTask, RateLimitedTask, TenantTask
from .rules.errors import (
    Aborted,
    BacklogFull,
    ConfigurationError,
    Draining,
    EnqueueRefused,
    InvalidCheckpoint,
    InvalidTask,
    InvalidTenant,
    NotFound,
    RateLimitError,
    StoreUnavailable,
    TenancyError,
)
from .rules.limits import ConcurrencyLimit, Decision, RateLimit, RetryAfter
from .rules.reports import Finding, LimitInfo, QueueInfo, SlotInfo, TaskState, TaskStatus, TenantInfo
from .rules.slots import Slot
from .rules.tenants import Tenant
from .surfaces.limiter import AsyncRateLimiter, RateLimiter
from .surfaces.tenancy import Tenancy

__version__ = "0.1.0"

__all__ = [
    "AbortSignal",
    "AbortableTask",
    "Aborted",
    "AsyncRateLimiter",
    "BacklogFull",
    "ConcurrencyLimit",
    "ConfigurationError",
    "Decision",
    "Draining",
    "EnqueueRefused",
    "Finding",
    "InvalidCheckpoint",
    "InvalidTask",
    "InvalidTenant",
    "LimitInfo",
    "NotFound",
    "QueueInfo",
    "RateLimit",
    "RateLimitError",
    "RateLimitedTask",
    "RateLimiter",
    "RetryAfter",
    "Slot",
    "SlotInfo",
    "SlotProcessor",
    "StoreUnavailable",
    "TaskState",
    "TaskStatus",
    "Tenancy",
    "TenancyError",
    "Tenant",
    "TenantInfo",
    "TenantTask",
    "current_tenant",
    "signals",
    "tenant_context",
]

_hooks.install()
