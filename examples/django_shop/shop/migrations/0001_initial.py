import secrets

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Account",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("plan", models.CharField(default="free", max_length=20)),
                ("api_key", models.CharField(default=secrets.token_hex, max_length=64, unique=True)),
            ],
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("shipped_as", models.CharField(blank=True, max_length=20)),
                ("account", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="shop.account")),
            ],
        ),
    ]
