"""``celery tenancy``. Celery loads this module for every one of its commands."""

from . import reporting, slots, steering
from .common import tenancy

__all__ = ["reporting", "slots", "steering", "tenancy"]
