"""The stored format's version, and the prefix of its keys."""

from __future__ import annotations

FORMAT_VERSION = 2


def key_prefix(name: str, global_prefix: str = "") -> str:
    return f"{global_prefix}{{{name}}}:{FORMAT_VERSION}:"
