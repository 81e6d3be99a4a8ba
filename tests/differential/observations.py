"""From a scenario's records to aspects that two runs can be compared by, such as ``request.headers.mine``."""

import json
import re
from collections import defaultdict
from functools import partial

from .tasks import as_json

#: The outcome of a scenario that raised what it did not expect has this key.
BROKE = "broke"
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
#: What changes from one run of plain Celery to the next. The table's own dates are in 2001 and 2101.
VARYING = (
    (r"20[2-9]\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?", "<time>"),
    (r"datetime\.datetime\(20[2-9]\d[\d, ]*", "datetime(<time>"),
    (r"gen\d+@", "gen@"),
    (r"0x[0-9a-f]{6,}", "<address>"),
    (r"Job: \d+", "Job"),
)
#: Of these, only the type is compared.
MEASURED = {"pid", "clock", "timestamp", "local_received", "runtime", "expiration"}
#: Their items are aspects of their own.
NESTED = {"headers", "properties", "delivery_info", "request", "result"}


def _add(aspects, aspect, task, fields):
    for name, value in fields.items():
        if name in NESTED and isinstance(value, dict):
            _add(aspects, f"{aspect}.{name}", task, value)
        elif value is not None:
            if name in MEASURED:
                value = type(value).__name__
            elif name == "traceback" and isinstance(value, str):
                value = value.strip().splitlines()[-1:]
            aspects[f"{aspect}.{name}"].append([task, value])


def _sequence_of(record):
    """Order is certain only within one task and one process, and not for the send and the receipt of a retry."""
    # A task's own event comes from the child, though under the worker's name.
    if record.name in ("task_received", "task-received", "task-sent", "task-progress"):
        return None
    return f"{record.kind}s in {record.fields['hostname'] if record.kind == 'event' else record.place}"


def _without_inheritance(fields):
    """The signatures that follow a task carry its tenant, at any depth. That is ``differences.ADDED_FIELDS``."""
    fields.pop("inherited_tenant", None)
    return fields


def observe(app, outcome, records):
    numbers = {task_id: number for number, task_id in enumerate(dict.fromkeys(each.id for each in records), 1)}
    sequences, fields = defaultdict(list), defaultdict(list)
    for each in records:
        if each.kind == "request":
            sequences[f"starts on {each.fields.get('hostname')}"].append(each.id)
            _add(fields, "request", each.id, each.fields)
    for each in sorted(records, key=lambda each: numbers[each.id]):
        if each.kind != "request":
            _add(fields, f"{each.kind}.{each.name}", each.id, each.fields)
            if sequence := _sequence_of(each):
                sequences[sequence].append([each.id, each.name])
    if app.conf.result_backend != "rpc://":
        for task_id in filter(None, numbers):
            _add(fields, "stored", task_id, as_json(app.backend.get_task_meta(task_id, cache=False)))

    text = json.dumps([as_json(outcome), sequences, fields])
    text = re.sub(UUID, lambda found: f"#{numbers.get(found[0], '')}", text)
    for pattern, placeholder in VARYING:
        text = re.sub(pattern, placeholder, text)
    outcome, sequences, fields = json.loads(text, object_hook=_without_inheritance)
    in_order = partial(sorted, key=partial(json.dumps, sort_keys=True))
    return {"outcome": outcome, **sequences, **{aspect: in_order(values) for aspect, values in fields.items()}}
