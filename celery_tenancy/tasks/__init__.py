"""The base classes, and what a task has while it runs."""
