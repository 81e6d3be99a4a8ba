import os

SECRET_KEY = "for tests"
USE_TZ = True
INSTALLED_APPS = ["django_celery_beat"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SITE_DATABASE"]}}

CELERY_BROKER_URL = os.environ["SITE_REDIS"]
CELERY_TENANCY_TIERS = {"basic": {"concurrency": 1}}
