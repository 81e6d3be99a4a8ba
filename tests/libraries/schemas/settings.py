import os

SECRET_KEY = "for tests"
INSTALLED_APPS = SHARED_APPS = ["django_tenants", "django.contrib.contenttypes", "tests.libraries.schemas"]
TENANT_APPS = ["django.contrib.contenttypes"]
TENANT_MODEL, TENANT_DOMAIN_MODEL = "schemas.Customer", "schemas.Domain"
DATABASES = {"default": {"ENGINE": "django_tenants.postgresql_backend", "NAME": os.environ["PGDATABASE"]}}
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

CELERY_BROKER_URL = CELERY_RESULT_BACKEND = os.environ["REDIS_URL"]
