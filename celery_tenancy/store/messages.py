"""A Celery message as Redis holds it. The body stays as its serializer made it."""

from __future__ import annotations

from typing import Any, NamedTuple

import kombu
import msgpack
from kombu.utils import json

from ..model.errors import InvalidTask

LARGEST_MESSAGE = 16 * 2**20

# Part of the format: these headers are stored by position, which halves a small message.
_HEADERS = (
    "lang", "task", "id", "shadow", "eta", "expires", "group", "group_index", "retries", "timelimit", "root_id",
    "parent_id", "argsrepr", "kwargsrepr", "origin", "ignore_result", "replaced_task_nesting", "stamped_headers",
    "stamps",
)  # fmt: skip
_ABSENT = {"retries": 0, "replaced_task_nesting": 0, "argsrepr": "", "kwargsrepr": ""}


def _as_json(value: object) -> msgpack.ExtType:
    return msgpack.ExtType(0, json.dumps(value).encode())


def _from_json(_code: int, text: bytes) -> Any:
    return json.loads(text)


class Envelope(NamedTuple):
    headers: dict[str, Any]
    properties: dict[str, Any]
    content_type: str
    content_encoding: str
    #: Bytes or text.
    body: Any

    def pack(self) -> bytes:
        rest = self.headers.copy()
        usual = [rest.pop(name, _ABSENT.get(name)) for name in _HEADERS]
        packed: bytes = msgpack.packb((usual, rest, *self[1:]), default=_as_json, unicode_errors="surrogatepass")
        if len(packed) > LARGEST_MESSAGE:
            raise InvalidTask(
                f"The message for {self.headers['task']} is {len(packed)} bytes; the limit is {LARGEST_MESSAGE}"
                " (16 MiB). Send a reference to the data instead."
            )
        return packed

    @classmethod
    def unpack(cls, packed: bytes) -> Envelope:
        usual, headers, *rest = msgpack.unpackb(
            packed, ext_hook=_from_json, unicode_errors="surrogatepass", strict_map_key=False
        )
        headers.update(zip(_HEADERS, usual, strict=True))
        return cls(headers, *rest)

    def as_message(self, queue: str, accept: Any) -> Any:
        return kombu.Message(
            self.body,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            delivery_info={"exchange": "", "routing_key": queue},
            properties=self.properties,
            headers=self.headers,
            accept=accept,
        )
