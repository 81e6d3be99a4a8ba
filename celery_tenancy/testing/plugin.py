"""The pytest fixture."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from .fleet import Fleet


@pytest.fixture
def tenancy_fleet() -> Iterator[Callable[..., Fleet]]:
    """Call it with an app, for a ``celery_tenancy.testing.Fleet`` that lasts until the end of the test."""
    with ExitStack() as fleets:
        yield lambda app, **options: fleets.enter_context(Fleet(app, **options))
