"""Asking the resolver for tenants' tiers."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from typing import Any

from kombu.utils.functional import LRUCache

from ..model.errors import ConfigurationError
from ..model.settings import Settings, tier_named
from ..model.text import brief

logger = logging.getLogger(__name__)

TIER_CACHE_SECONDS, TIER_CACHE_SIZE = 60, 200_000


class Tiers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tiers: Any = LRUCache(TIER_CACHE_SIZE)

    def resolve(self, tenant: str) -> str | None:
        """The resolver's latest good answer, if there is one."""
        resolver = self._settings.tier_resolver
        if resolver is None:
            return None
        tier, fresh_until = self._tiers.get(tenant, (None, 0))
        if time.monotonic() >= fresh_until:
            tier = self._ask(resolver, tenant, tier)
            self._tiers[tenant] = (tier, time.monotonic() + TIER_CACHE_SECONDS)
        return tier  # type: ignore[no-any-return]

    def for_send(self, tenant: str) -> tuple[str | None, float]:
        """The tier, and when it was asked for by the monotonic clock."""
        tier = self.resolve(tenant)
        return tier, self._tiers[tenant][1] - TIER_CACHE_SECONDS if tier else 0

    def for_adoption(self, tenants: Iterable[str]) -> dict[str, tuple[str | None, float]]:
        return {tenant: self.for_send(tenant) for tenant in set(tenants)}

    def refresh(self, tenant: str) -> tuple[str, float]:
        """Asks now, and raises if the resolver fails."""
        resolver, asked_at = self._settings.tier_resolver, time.monotonic()
        if resolver is None:
            raise ConfigurationError("There is no tenancy_tier_resolver to ask.")
        answer = resolver(tenant)
        tier = self._settings.default_tier if answer is None else tier_named(self._settings, answer)
        if tier is None:
            raise ConfigurationError(f"tenancy_tier_resolver gave the unknown tier {brief(answer)} for {tenant!r}.")
        self._tiers[tenant] = (tier, asked_at + TIER_CACHE_SECONDS)
        return tier, asked_at

    def _ask(self, resolver: Any, tenant: str, last_known: str | None) -> str | None:
        try:
            answer = resolver(tenant)
        except Exception:
            logger.exception("tenancy_tier_resolver failed for tenant %r, which keeps its tier.", tenant)
            return last_known
        if answer is None:
            return self._settings.default_tier
        tier = tier_named(self._settings, answer)
        if tier is None:
            logger.error("tenancy_tier_resolver gave the unknown tier %s for tenant %r.", brief(answer), tenant)
        return tier or last_known
