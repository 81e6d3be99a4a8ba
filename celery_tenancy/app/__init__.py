"""What the package keeps for each Celery app."""
