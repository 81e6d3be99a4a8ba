"""Moving a store's clock, for tests."""

from __future__ import annotations

from .connection import Store


def stop(store: Store, at: float) -> None:
    """From now on, only ``advance`` moves the clock. ``at`` is a timestamp."""
    with store.client() as client:
        client.hset(f"{store.prefix}meta", "stopped_at", round(at * 1000))


def advance(store: Store, seconds: float) -> None:
    with store.client() as client:
        client.hincrbyfloat(f"{store.prefix}meta", "offset", round(seconds * 1000, 3))
