"""Everything that the dashboard can change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from flask import request

from ..control.commands import Progress
from ..model.scopes import Scope
from ..model.settings import OVERRIDABLE
from ..model.text import counted, plain, whole_number
from ..surfaces.tenancy import Tenancy
from .inputs import FAILURE_FILTERS, SCOPE, given, needed, task_ids
from .visitor import Visitor


@dataclass(frozen=True)
class Switch:
    """An operator's change that is quick and can be undone, so it is made at a click."""

    run: Callable[[Tenancy], object]
    done: str


@dataclass(frozen=True)
class Job:
    """A change that cannot be undone. It is counted first, and runs apart from the request."""

    verb: str
    past: str
    noun: str
    #: What it reaches, to follow the count.
    reach: str
    warning: str
    count: Callable[[], int]
    run: Callable[[Progress], int]


def _override(tenancy: Tenancy) -> None:
    fields = {name: None if plain(text) == "none" else text for name, text in given(*OVERRIDABLE).items()}
    tenancy.override(needed("tenant"), ttl=given("ttl").get("ttl"), **fields)


def _set_limit(tenancy: Tenancy, value: str | None) -> None:
    tenancy.set_limit(needed("limit"), value, group=given("group").get("group", "").splitlines() or None)


def _retry_slots(tenancy: Tenancy) -> None:
    index = request.values.get("index")
    tenancy.retry_slots(needed("name"), whole_number("index", index, least=0) if index else None)


SWITCHES = {
    "pause": Switch(lambda api: api.pause(**given(*SCOPE)), "Paused. Running tasks go on, and sends are accepted."),
    "resume": Switch(lambda api: api.resume(**given(*SCOPE)), "Resumed."),
    "drain": Switch(lambda api: api.drain(**given(*SCOPE)), "Draining. New sends are refused until you resume."),
    "set-tier": Switch(lambda api: api.set_tier(needed("tenant"), needed("tier")), "The tier is set."),
    "reset-tier": Switch(lambda api: api.set_tier(needed("tenant"), None), "The tier is no longer set by hand."),
    "refresh-tier": Switch(lambda api: api.refresh_tier(needed("tenant")), "The resolver was asked again."),
    "override": Switch(_override, "The override is in force."),
    "remove-override": Switch(lambda api: api.remove_override(needed("tenant")), "The overrides are removed."),
    "set-limit": Switch(lambda api: _set_limit(api, needed("value")), "The limit is changed."),
    "reset-limit": Switch(lambda api: _set_limit(api, None), "The limit is as the code declares it."),
    "pause-slots": Switch(lambda api: api.pause_slots(needed("name")), "The processor is paused."),
    "resume-slots": Switch(lambda api: api.resume_slots(needed("name")), "The processor is resumed."),
    "retry-slots": Switch(_retry_slots, "The next tick tries again."),
}

CANCELLED = "Cancelled tasks cannot be brought back."
ABORTED = f"Running tasks are told to abort. {CANCELLED}"
REPLAYED = "Each is sent again as a new task, which resumes from its checkpoint and waits its turn."
DISCARDED = "Discarded failures cannot be replayed."


def _filtered(who: Visitor, method: Callable[..., int], names: tuple[str, ...], *words: str) -> Job:
    verb, past, noun, warning = words
    filters: dict[str, Any] = given(*names)
    if tenant := who.pin(filters.get("tenant")):
        filters["tenant"] = tenant
    reach = "of " + ", ".join(f"{name} {value!r}" for name, value in filters.items())
    return Job(
        verb,
        past,
        noun,
        reach,
        warning,
        count=lambda: who.within(method, 0, **filters, dry_run=True),
        run=lambda progress: who.within(method, 0, **filters, progress=progress),
    )


def _selected(who: Visitor, method: Callable[..., int], *words: str) -> Job:
    verb, past, noun, warning = words
    ids = task_ids()
    apply = partial(who.apply, method, ids, given("tenant").get("tenant"))
    reach = f"named {ids[0]!r}" if len(ids) == 1 else f"with the {len(ids)} ids that you selected"
    return Job(verb, past, noun, reach, warning, lambda: apply(dry_run=True), lambda _: apply(dry_run=False))


def _clean(who: Visitor) -> Job:
    tenancy = who.fleet
    rules: dict[str, Any] = given("queue", "retention", "keep")
    reach = "of finished tasks" + "".join(f", {name} {value!r}" for name, value in rules.items())
    return Job(
        *("Drop", "Dropped", "record", reach, "Their status will be unknown. Results and failures are not touched."),
        count=lambda: tenancy.clean(**rules, dry_run=True),
        run=lambda progress: tenancy.clean(**rules, progress=progress),
    )


def _release(who: Visitor) -> Job:
    tenancy, queue = who.fleet, given("queue").get("queue")
    reach = f"of {Scope(queue=queue) if queue else 'every queue'} to the broker"
    warning = "They leave the fair queues. Stop the workers that use the Redis backlog first."
    return Job(
        *("Release", "Released", "task", reach, warning),
        count=lambda: tenancy.release(queue=queue, dry_run=True),
        run=lambda progress: tenancy.release(queue=queue, progress=progress),
    )


def _reset_slots(who: Visitor) -> Job:
    tenancy, name = who.fleet, needed("name")
    info = next((each for each in tenancy.slots() if each.name == name), None)

    def run(_: Progress) -> int:
        tenancy.reset_slots(name)
        return 1

    done = counted(info.processed if info else 0, "item")
    warning = f"It starts again from slot 0, so the {done} that it has done in this cycle will be done again."
    return Job("Reset", "Reset", "slot processor", f"named {name!r}", warning, lambda: int(bool(info)), run)


def _finish_upgrade(who: Visitor) -> Job:
    tenancy = who.fleet
    warning = "Senders and limiters of the previous release will get errors from now on."
    return Job(
        *("Finish", "Finished", "upgrade", "of the stored format", warning),
        count=lambda: int(tenancy.is_upgrading()),
        run=lambda _: int(tenancy.finish_upgrade()),
    )


REPLAY = ("Replay", "Replayed", "failed task", REPLAYED)
DISCARD = ("Discard", "Discarded", "failed task", DISCARDED)
CANCEL = ("Cancel", "Cancelled", "task", ABORTED)

JOBS: dict[str, Callable[[Visitor], Job]] = {
    "clear": lambda who: _filtered(who, Tenancy.clear, SCOPE, "Cancel", "Cancelled", "waiting task", CANCELLED),
    "cancel-all": lambda who: _filtered(who, Tenancy.cancel_all, SCOPE, *CANCEL),
    "replay-all": lambda who: _filtered(who, Tenancy.replay_all, FAILURE_FILTERS, *REPLAY),
    "discard-all": lambda who: _filtered(who, Tenancy.discard_all, FAILURE_FILTERS, *DISCARD),
    "cancel": lambda who: _selected(who, Tenancy.cancel_each, *CANCEL),
    "replay": lambda who: _selected(who, Tenancy.replay_each, *REPLAY),
    "discard": lambda who: _selected(who, Tenancy.discard_each, *DISCARD),
    "clean": _clean,
    "release": _release,
    "finish-upgrade": _finish_upgrade,
    "reset-slots": _reset_slots,
}
