"""What a Django project names in its settings."""

from .middleware import TenantMiddleware

__all__ = ["TenantMiddleware"]
