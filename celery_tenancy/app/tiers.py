"""When the resolver is asked, and what this process remembers of its answers."""

from __future__ import annotations

import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from celery import current_task
from kombu.exceptions import OperationalError

from ..model.errors import ConfigurationError
from ..model.settings import Settings
from ..model.tenants import Tenant, ambient_tenant
from .resolver import Answer, Resolver

TIER_CACHE_SECONDS, TIER_CACHE_SIZE = 60, 200_000

#: A send that carries this leaves the tenant in the tier that Redis knows.
NO_ANSWER = (None, 0.0)

SentTier = tuple[str | None, float]


def _now() -> float:
    """The test kit moves this module's clock."""
    return time.monotonic()


def _is_fresh(answer: Answer | None) -> bool:
    return answer is not None and time.monotonic() - answer.asked_at < TIER_CACHE_SECONDS


def _in_worker_task() -> bool:
    task: Any = current_task
    running = task and task.app.current_worker_task
    return bool(running and not running.request.is_eager)


def _keep(cache: OrderedDict[str, Any], tenant: str, value: object) -> None:
    cache[tenant] = value
    if len(cache) > TIER_CACHE_SIZE:
        cache.popitem(last=False)


class Tiers:
    """Any thread may use it, and it has no lock that a fork could leave taken."""

    def __init__(
        self, settings: Settings, in_store: Callable[[Sequence[str]], Mapping[str, tuple[str, float]]] = lambda _: {}
    ) -> None:
        """``in_store`` gives the answers that Redis has."""
        self._settings, self._in_store = settings, in_store
        self._resolver = Resolver(settings.tier_resolver, settings, _now) if settings.tier_resolver else None
        self._answers: OrderedDict[str, Answer] = OrderedDict()
        self._failed_at: OrderedDict[str, float] = OrderedDict()

    def for_send(self, tenant: str) -> SentTier:
        """The latest good answer, and when it was asked for by the monotonic clock."""
        answer = self._answers.get(tenant)
        if answer and time.monotonic() - answer.asked_at < TIER_CACHE_SECONDS:
            return answer
        if self._resolver is None:
            return NO_ANSWER
        running = ambient_tenant.get()
        if type(running) is Tenant and running.tier and running == tenant:
            # A worker is running this tenant's task, so the fleet keeps its tier up to date already.
            return NO_ANSWER
        if not _in_worker_task():
            return self._ask(tenant) or NO_ANSWER
        if self._unknown_to_fleet([tenant]):
            self._ask(tenant)
        return self._answers.get(tenant, NO_ANSWER)

    def for_adoption(self, tenants: Iterable[str]) -> dict[str, SentTier]:
        """``for_send`` for a page of tenants."""
        wanted = set(tenants)
        if self._resolver:
            self.ask_all(self._unknown_to_fleet(wanted))
        return {tenant: self._answers.get(tenant, NO_ANSWER) for tenant in wanted}

    def for_local_run(self, tenant: str) -> str | None:
        """Outside a worker this is mostly a test, which must not get the answer of the test before it."""
        tier = (self.for_send(tenant) if _in_worker_task() else self._ask(tenant) or NO_ANSWER)[0]
        return tier or self._settings.default_tier

    def resolve(self, tenant: str) -> str | None:
        return self.for_send(tenant)[0]

    def refresh(self, tenant: str) -> tuple[str, float]:
        """Asks now, and raises if the resolver fails."""
        if self._resolver is None:
            raise ConfigurationError("There is no tenancy_tier_resolver to ask.")
        answer = self._resolver.ask(tenant)
        self._note(tenant, answer)
        return answer

    def ask_all(self, tenants: Collection[str], *, in_parallel: bool = True) -> dict[str, Answer]:
        """Asks now, and leaves out the tenants for which that failed."""
        answers = self._resolver.try_to_ask_all(tenants, in_parallel) if self._resolver else {}
        for tenant in tenants:
            self._note(tenant, answers.get(tenant))
        return answers

    @property
    def has_resolver(self) -> bool:
        return self._resolver is not None

    @property
    def rest(self) -> float:
        """The seconds for which a failing resolver is left alone."""
        return self._resolver.breaker.rest() if self._resolver else 0

    def _ask(self, tenant: str) -> Answer | None:
        if self._resolver:
            self._note(tenant, self._resolver.try_to_ask(tenant))
        return self._answers.get(tenant)

    def _note(self, tenant: str, answer: Answer | None) -> None:
        known = self._answers.get(tenant)
        if answer is None:
            _keep(self._failed_at, tenant, time.monotonic())
        elif known is None or known.asked_at <= answer.asked_at:
            _keep(self._answers, tenant, answer)

    def _unknown_to_fleet(self, tenants: Iterable[str]) -> list[str]:
        """Workers share their answers through Redis, or each would ask about every tenant."""
        stale = [each for each in tenants if not (_is_fresh(self._answers.get(each)) or self._has_just_failed(each))]
        # An outage is for the send to report, or to wait out.
        with contextlib.suppress(OperationalError):
            for tenant, answer in (self._in_store(stale) if stale else {}).items():
                self._note(tenant, Answer(*answer))
        return [each for each in stale if not _is_fresh(self._answers.get(each))]

    def _has_just_failed(self, tenant: str) -> bool:
        """A worker goes on with an old answer for a minute. With none, it asks again after a second."""
        failed_at = self._failed_at.get(tenant)
        pause = TIER_CACHE_SECONDS if tenant in self._answers else 1
        return failed_at is not None and time.monotonic() - failed_at < pause
