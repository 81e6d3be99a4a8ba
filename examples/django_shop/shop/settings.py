import os
import secrets

SECRET_KEY = secrets.token_hex()
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
# PGHOST, PGUSER and PostgreSQL's other variables say where the server is.
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ.get("PGDATABASE", "shop")}}

MIDDLEWARE = ["celery_tenancy.django.TenantMiddleware"]

CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
CELERY_TENANCY_TIERS = {
    "free": {"weight": 1, "concurrency": 1, "max_backlog": 3},
    "enterprise": {"weight": 20},
}
CELERY_TENANCY_TIER_RESOLVER = "shop.accounts:plan_of"
CELERY_TENANCY_REQUEST_TENANT = "shop.accounts:account_of"
