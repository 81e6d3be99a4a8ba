"""Getting an app to a child that is spawned, when its settings hold a function that pickle cannot name."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Mapping
from functools import cached_property
from types import FunctionType
from typing import Any

from ..compat import private
from ..model.errors import ConfigurationError
from ..model.settings import given_settings, is_setting


def _origin(function: FunctionType) -> tuple[str, int]:
    return function.__qualname__, function.__code__.co_firstlineno


class Reimported:
    """Stands for a lambda or a closure. Importing the app's module makes it again, in the settings of its own app."""

    def __init__(self, setting: str, function: FunctionType) -> None:
        self._setting, self._module, self._origin = setting, function.__module__, _origin(function)

    @cached_property
    def __wrapped__(self) -> Callable[..., Any]:
        importlib.import_module(self._module)
        for app in private.all_apps():
            for _, value in given_settings(*private.configuration_keys(app)):
                if isinstance(value, FunctionType) and _origin(value) == self._origin:
                    return value
        raise ConfigurationError(
            f"{self._setting} is {self._origin[0]}, which importing {self._module} does not set. Under the spawn start"
            " method, give a function at the top level of a module, or its import path."
        )

    def __call__(self, *args: Any) -> Any:
        return self.__wrapped__(*args)


def _picklable(key: str, value: object) -> object:
    if isinstance(value, FunctionType) and is_setting(key[key.lower().find("tenancy") :]):
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError):
            return Reimported(key, value)
    return value


def reduce_keys(original: Callable[..., dict[str, Any]], app: Any) -> dict[str, Any]:
    fields = original(app)
    for name in ("changes", "config_source"):
        if isinstance(given := fields.get(name), Mapping):
            changed = {key: new for key, old in given.items() if (new := _picklable(str(key), old)) is not old}
            fields[name] = {**given, **changed} if changed else given
    return fields
