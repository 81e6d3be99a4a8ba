"""One table of scenarios, played on plain Celery and on both backlogs."""
