"""What a visitor of the dashboard may see and do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final

from ..model.errors import ConfigurationError
from ..model.tenants import TenantId, tenant_id
from ..model.text import brief


class AllTenants(Enum):
    """No tenant's id can be mistaken for it."""

    ALL_TENANTS = "all"


ALL_TENANTS: Final = AllTenants.ALL_TENANTS


@dataclass(frozen=True, kw_only=True)
class Access:
    #: Who the log of actions names.
    user: str
    tenant: TenantId | AllTenants
    write: bool = False
    #: Whether arguments and error texts are shown and searched.
    arguments: bool = False

    def __post_init__(self) -> None:
        if self.user is None or not str(self.user).strip():
            raise ConfigurationError("Access needs a user, for the log of actions to name.")
        if self.tenant is None:
            raise ConfigurationError("Access needs a tenant's id or ALL_TENANTS, not None. To refuse, return None.")
        if self.tenant is not ALL_TENANTS:
            tenant_id(self.tenant, "Access's tenant")
        for name in ("write", "arguments"):
            # The text "false" is true, and so is a method that nobody called.
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigurationError(f"Access's {name} must be True or False, not {brief(value)}.")


Authorize = Callable[[Any], Access | None]
