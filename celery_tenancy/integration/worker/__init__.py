"""What runs in the main process of ``celery worker``."""
