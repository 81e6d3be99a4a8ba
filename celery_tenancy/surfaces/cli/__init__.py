"""``celery tenancy``. Celery loads this module for every one of its commands."""

from . import accounts, repair, reporting, slots, steering, web
from .common import tenancy

__all__ = ["accounts", "repair", "reporting", "slots", "steering", "tenancy", "web"]
