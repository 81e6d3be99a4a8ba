import contextlib

import django
from django.core.management import call_command
from django.db import transaction

from celery_tenancy import tenant_context

from .tasks import greet

django.setup()
call_command("migrate", verbosity=0)
with contextlib.suppress(KeyError), transaction.atomic(), tenant_context("acme"):
    greet.delay_on_commit("rolled back")
    raise KeyError
with transaction.atomic(), tenant_context("acme"):
    greet.delay_on_commit("committed")
