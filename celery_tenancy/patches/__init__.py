"""Every change to Celery's classes and objects."""
