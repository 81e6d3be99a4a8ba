"""Canvases: each takes its inherited tenant when it is sent, and a group or chord is accepted whole."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..rules.tenants import tenant_id
from .context import INHERITED, TENANT, ambient_tenant, inherited_tenant
from .outbox import batched
from .runtime import runtime_of


@contextlib.contextmanager
def _under_own_tenant(canvas: Any, options: dict[str, Any]) -> Iterator[None]:
    """Celery hands a chain's options to its first task alone, so a canvas's tenant becomes the context's."""
    given = {**canvas.options, **options}
    tenant = given.get(INHERITED) if given.get(TENANT) is None else tenant_id(given[TENANT])
    token = ambient_tenant.set(ambient_tenant.get() if tenant is None else tenant)
    try:
        yield
    finally:
        ambient_tenant.reset(token)


def _whole(canvas: Any) -> contextlib.AbstractContextManager[None]:
    # Finding the app already draws on the canvas's generator.
    since, app = time.monotonic(), canvas.app
    return batched(since) if runtime_of(app).in_use and not app.conf.task_always_eager else contextlib.nullcontext()


def wrap_chain_run(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(chain: Any, /, *args: Any, **options: Any) -> Any:
        with _under_own_tenant(chain, options):
            return original(chain, *args, **options)

    return run


def wrap_apply_async(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply_async(group_or_chord: Any, /, *args: Any, **options: Any) -> Any:
        with _under_own_tenant(group_or_chord, options), _whole(group_or_chord):
            return original(group_or_chord, *args, **options)

    return apply_async


def wrap_chord_run(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(chord: Any, /, header: Any, body: Any, *args: Any, **options: Any) -> Any:
        tenant = inherited_tenant()
        if tenant or runtime_of(chord.app).in_use:
            # Even "no tenant" is fixed now, or the callback would take that of whichever member ends last.
            body.options.setdefault(INHERITED, str(tenant or ""))
        return original(chord, header, body, *args, **options)

    return run
