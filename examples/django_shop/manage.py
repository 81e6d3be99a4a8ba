"""A Django project whose accounts have plans.

export PGHOST=localhost PGDATABASE=shop REDIS_URL=redis://localhost:6379/0
python manage.py migrate
celery -A shop worker &
python manage.py runserver
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
