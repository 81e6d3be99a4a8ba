"""Loading the Lua scripts, with their ``--@include`` lines expanded."""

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


def _expand(path: Path, seen: set[str]) -> str:
    def include(found: re.Match[str]) -> str:
        if found[1] in seen:
            return ""
        seen.add(found[1])
        return _expand(FOLDER / "include" / f"{found[1]}.lua", seen)

    return re.sub(r"^--@include (\w+)\n", include, path.read_text("utf-8"), flags=re.MULTILINE)


@cache
def script(name: str) -> Script:
    source = _expand(FOLDER / f"{name}.lua", set()).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
