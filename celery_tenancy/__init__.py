"""Fair tenant queues, fleet-wide limits, abort signals and slot processors for Celery."""

from . import signals
from .model.errors import (
    Aborted,
    BacklogFull,
    ConfigurationError,
    Draining,
    EnqueueRefused,
    FormatError,
    InvalidCheckpoint,
    InvalidTask,
    InvalidTenant,
    NotFound,
    RateLimitError,
    StoreUnavailable,
    TenancyError,
)
from .model.history import Action, FailedTask, FailureGroup, Histogram, Page, TaskInfo, Timings, Usage, WorkerInfo
from .model.keys import Debounce, Ordered, Unique
from .model.limits import ConcurrencyLimit, Decision, RateLimit, RetryAfter
from .model.pressure import LimitLevel, TenantShare
from .model.reports import Finding, LimitInfo, PauseInfo, QueueInfo, SlotInfo, TaskState, TaskStatus, TenantInfo
from .model.slots import Slot
from .model.tenants import Tenant, current_tenant, tenant_context
from .patches import table as _patches
from .slots.processor import SlotProcessor
from .surfaces.limiter import AsyncRateLimiter, RateLimiter
from .surfaces.tenancy import Tenancy
from .tasks.abort import AbortSignal
from .tasks.base import AbortableTask, RateLimitedTask, TenantTask
from .tasks.logs import TenantLogFilter
from .tasks.typed import tenant_task

__version__ = "0.2.0"

__all__ = [
    "AbortSignal",
    "AbortableTask",
    "Aborted",
    "Action",
    "AsyncRateLimiter",
    "BacklogFull",
    "ConcurrencyLimit",
    "ConfigurationError",
    "Debounce",
    "Decision",
    "Draining",
    "EnqueueRefused",
    "FailedTask",
    "FailureGroup",
    "Finding",
    "FormatError",
    "Histogram",
    "InvalidCheckpoint",
    "InvalidTask",
    "InvalidTenant",
    "LimitInfo",
    "LimitLevel",
    "NotFound",
    "Ordered",
    "Page",
    "PauseInfo",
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
    "TaskInfo",
    "TaskState",
    "TaskStatus",
    "Tenancy",
    "TenancyError",
    "Tenant",
    "TenantInfo",
    "TenantLogFilter",
    "TenantShare",
    "TenantTask",
    "Timings",
    "Unique",
    "Usage",
    "WorkerInfo",
    "current_tenant",
    "signals",
    "tenant_context",
    "tenant_task",
]

_patches.install()
