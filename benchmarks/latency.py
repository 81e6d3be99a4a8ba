"""Beside plain Celery, with the sender and the worker both far from Redis."""

from .canvas import chains
from .sending import compare_senders, delays, small_groups
from .throughput import beside_celery

#: Round trips, in milliseconds.
DISTANCES = (2, 20)


def latency():
    """Sending, running and a chain at 2 ms and 20 ms from Redis, beside plain Celery."""
    for distance in DISTANCES:
        far = f"at {distance} ms"
        compare_senders(f"delay() {far}", "tasks/s", delays, distance=distance)
        compare_senders(f"delay() with a backend {far}", "tasks/s", delays, distance=distance, results_too=True)
        compare_senders(f"group of 10 {far}", "tasks/s", small_groups, distance=distance)
        for pool in ("prefork", "threads"):
            beside_celery(f"{pool} -c 8 {far}", pool, 8, count=10_000, distance=distance)
        compare_senders(f"chain of 10 {far}", "chains/s", chains, distance=distance, results_too=True)
