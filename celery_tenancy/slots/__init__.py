"""Slot processors."""
