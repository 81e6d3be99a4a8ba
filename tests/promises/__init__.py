"""The scheduler's six promises, checked on seeded scenarios against a reference in plain Python."""
