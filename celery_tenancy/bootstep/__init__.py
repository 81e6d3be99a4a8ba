"""Puts a worker's parts together, and joins them to ``celery worker``."""
