import secrets

from celery import current_app
from django.db import models, transaction
from django.db.models.signals import post_save
from django.dispatch import receiver

from celery_tenancy import Tenancy


class Account(models.Model):
    plan = models.CharField(max_length=20, default="free")
    api_key = models.CharField(max_length=64, unique=True, default=secrets.token_hex)


class Order(models.Model):
    account = models.ForeignKey(Account, models.CASCADE)
    shipped_as = models.CharField(max_length=20, blank=True)


@receiver(post_save, sender=Account)
def follow_plan(instance, created, **_):
    if not created:
        # With robust=True an outage is only logged. The workers find the new plan within a minute anyway.
        transaction.on_commit(lambda: Tenancy(current_app).refresh_tier(instance.pk), robust=True)
