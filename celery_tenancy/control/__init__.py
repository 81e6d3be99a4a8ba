"""Cancelling and purging, and the results that tasks are then owed."""
