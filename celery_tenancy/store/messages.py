"""A Celery message as Redis holds it. The body stays as its serializer made it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import kombu
import msgpack
from celery.utils.saferepr import saferepr
from celery.worker.strategy import hybrid_to_proto2  # type: ignore[attr-defined]
from kombu.utils import json

from ..model.errors import InvalidTask

LARGEST_MESSAGE = 16 * 2**20

# Format 1 stored these headers by position, and the rest by name.
_FORMAT_1_HEADERS = (
    "lang", "task", "id", "shadow", "eta", "expires", "group", "group_index", "retries", "timelimit", "root_id",
    "parent_id", "argsrepr", "kwargsrepr", "origin", "ignore_result", "replaced_task_nesting", "stamped_headers",
    "stamps",
)  # fmt: skip

# Part of the format, from here to the class. A header that has its usual value is left out.
_USUAL: dict[str, Any] = {
    **dict.fromkeys(("shadow", "eta", "expires", "group", "group_index", "parent_id", "stamped_headers")),
    "lang": "py",
    "retries": 0,
    "replaced_task_nesting": 0,
    "timelimit": [None, None],
    "stamps": {},
    "kwargsrepr": "{}",
}
_NO_CANVAS = ', {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
#: Flags: the body had ``_NO_CANVAS`` at its end, and ``correlation_id`` was the task's id.
_CUT, _CORRELATED = 1, 2
_JSON = ("application/json", "utf-8")

_UNUSUAL = object()
_SCALARS = frozenset({str, int, float, bool, type(None)})


def _as_json(value: object) -> msgpack.ExtType:
    return msgpack.ExtType(0, json.dumps(value).encode())


def _from_json(_code: int, text: bytes) -> Any:
    return json.loads(text)


def _check_keys(fields: dict[str, Any]) -> None:
    """MessagePack writes a key, such as a tuple, that it cannot read. kombu's JSON refuses it, as in a plain send."""
    for name, value in fields.items():
        if type(value) not in _SCALARS or type(name) is not str:
            json.dumps({name: value})


def as_protocol_2(body: Any, headers: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """The body and headers of a task's message in either protocol."""
    if not isinstance(body, dict):
        return body, headers or {}
    converted, fields, _, _ = hybrid_to_proto2(SimpleNamespace(headers=headers), body)
    fields.pop("meth")
    fields.setdefault("group_index", body.get("group_index"))
    fields["group"] = fields["group"] or body.get("taskset")
    for name, value in zip(("argsrepr", "kwargsrepr"), converted, strict=False):
        fields[name] = fields[name] or saferepr(value, 1024)
    return converted, fields


def call_in(body: Any) -> tuple[Any, Any]:
    """The ``args`` and ``kwargs`` in a message's body."""
    args, kwargs, _ = as_protocol_2(body, None)[0]
    return args, kwargs


class Envelope(NamedTuple):
    headers: dict[str, Any]
    properties: dict[str, Any]
    content_type: str
    content_encoding: str
    #: Bytes or text.
    body: Any

    def pack(self) -> bytes:
        headers, properties, content_type, encoding, body = self
        usual = _USUAL.get
        rest = {name: value for name, value in headers.items() if value != usual(name, _UNUSUAL)}
        take, properties, flags = rest.pop, properties.copy(), 0
        task, task_id = take("task", None), take("id", None)
        named = task, task_id, take("argsrepr", ""), take("origin", None), take("ignore_result", None)
        if rest.get("root_id") == task_id:
            take("root_id", None)
        if properties.get("correlation_id", _UNUSUAL) == task_id:
            del properties["correlation_id"]
            flags = _CORRELATED
        if type(body) is str and body.endswith(_NO_CANVAS):
            body, flags = body[: -len(_NO_CANVAS)], flags | _CUT
        fields = (flags, *named, properties.pop("reply_to", None), rest, properties, body)
        _check_keys(rest)
        _check_keys(properties)
        if (content_type, encoding) != _JSON:
            fields += (content_type, encoding)  # type: ignore[assignment]
        packed: bytes = msgpack.packb(fields, default=_as_json, unicode_errors="surrogatepass")
        if len(packed) > LARGEST_MESSAGE:
            raise InvalidTask(
                f"The message for {task} is {len(packed)} bytes; the limit is {LARGEST_MESSAGE}"
                " (16 MiB). Send a reference to the data instead."
            )
        return packed

    @classmethod
    def unpack(cls, packed: bytes) -> Envelope:
        fields = msgpack.unpackb(packed, ext_hook=_from_json, unicode_errors="surrogatepass", strict_map_key=False)
        if type(fields[0]) is list:
            fields[1].update(zip(_FORMAT_1_HEADERS, fields[0], strict=True))
            return cls(*fields[1:])
        flags, task, task_id, argsrepr, origin, ignore_result, reply_to, rest, properties, body, *content = fields
        headers = {
            **_USUAL,
            "timelimit": [None, None],
            "stamps": {},
            "task": task,
            "id": task_id,
            "root_id": task_id,
            "argsrepr": argsrepr,
            "origin": origin,
            "ignore_result": ignore_result,
            **rest,
        }
        if flags & _CORRELATED:
            properties["correlation_id"] = task_id
        if reply_to is not None:
            properties["reply_to"] = reply_to
        content_type, encoding = content or _JSON
        return cls(headers, properties, content_type, encoding, body + _NO_CANVAS if flags & _CUT else body)

    def as_message(self, queue: str, accept: Any) -> Any:
        return kombu.Message(
            self.body,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            delivery_info={"exchange": "", "routing_key": queue},
            # kombu gives a message without a priority this one.
            properties={"priority": 0, **self.properties},
            headers=self.headers,
            accept=accept,
        )
