"""The dashboard. It needs the ``web`` extra."""

from .access import ALL_TENANTS, Access
from .site import Dashboard, dashboard

__all__ = ["ALL_TENANTS", "Access", "Dashboard", "dashboard"]
