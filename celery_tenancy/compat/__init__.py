"""Every touch of a private part of Celery or the libraries under it."""
