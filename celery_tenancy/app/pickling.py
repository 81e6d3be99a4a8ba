"""Getting an app to a child that is spawned, when its settings hold a function that pickle cannot name."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from ..compat import private
from ..model.errors import ConfigurationError


def _name(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


class Reimported:
    """Stands for a lambda or the like. A child that imports the app's module makes it again, in an app of its own."""

    def __init__(self, app_name: str | None, setting: str, function: object) -> None:
        self._app_name, self._setting, self._name = app_name, setting, _name(function)
        self._module = getattr(function, "__module__", None) or type(function).__module__

    @cached_property
    def _function(self) -> Callable[..., Any]:
        importlib.import_module(self._module)
        for app in private.all_apps():
            for key, mapping in private.configuration_keys(app)[1] if app.main == self._app_name else ():
                if key == self._setting and _name(mapping[key]) == self._name:
                    return mapping[key]  # type: ignore[no-any-return]
        raise ConfigurationError(
            f"{self._setting} is {self._name}, which importing the app's modules does not set. Under the spawn start"
            " method, give a function at the top level of a module, or its import path."
        )

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


def _picklable(app: Any, key: object, value: object) -> object:
    if callable(value) and isinstance(key, str) and "tenancy" in key.lower():
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Reimported(app.main, key, value)
    return value


def reduce_keys(original: Callable[..., dict[str, Any]], app: Any) -> dict[str, Any]:
    fields = original(app)
    for name in ("changes", "config_source"):
        if isinstance(given := fields.get(name), Mapping):
            changed = {key: new for key, old in given.items() if (new := _picklable(app, key, old)) is not old}
            fields[name] = {**given, **changed} if changed else given
    return fields
