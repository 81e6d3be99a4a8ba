"""A seeded load under faults, and a checker that reads its history. Run it with ``tox -e chaos``."""
