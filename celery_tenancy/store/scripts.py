"""Loading the Lua scripts. Redis has no ``require``, so each script is bundled with the modules that it names."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once it is installed, and beside it in a checkout.
FOLDER = next(folder for folder in (_PACKAGE / "lua_scripts", _PACKAGE.parent / "lua_scripts") if folder.is_dir())


class Script(NamedTuple):
    source: bytes
    digest: bytes


# A module runs when it is first required, so a call pays only for the code that it reaches. A table of them would
# be built anew on every call.
_LOADER = """local loaded = {{}}
local function require(name)
  local module = loaded[name]
  if module then return module end
  {}
  loaded[name] = module
  return module
end
"""


def _read(name: str) -> str:
    return (FOLDER / f"{name}.lua").read_text("utf-8")


def _gather(source: str, modules: dict[str, str]) -> dict[str, str]:
    for name in re.findall(r"require\('([\w.]+)'\)", source):
        if name not in modules:
            modules[name] = _read(name.replace(".", "/"))
            _gather(modules[name], modules)
    return modules


@cache
def script(name: str) -> Script:
    """``name`` is the path under ``lua_scripts``, such as ``"worker/claim"``."""
    flags, _, body = _read(name).partition("\n")
    modules = "".join(
        f"if name == '{each}' then module = (function()\n{text}end)() end\n" for each, text in _gather(body, {}).items()
    )
    source = f"{flags}\n{_LOADER.format(modules)}{body}".encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
