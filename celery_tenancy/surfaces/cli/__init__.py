"""``celery tenancy``. Celery loads this module for every one of its commands."""

from . import builtins, reporting, slots, steering
from .common import tenancy

builtins.extend()

__all__ = ["reporting", "slots", "steering", "tenancy"]
