"""Reads a run's history, and says what it did wrong."""

from collections import Counter, defaultdict
from types import SimpleNamespace

from tests.harness.history import most_at_once, most_in_window

from .project import CAPS, RATE, VENDOR_RATE

# A task that has ended is still its worker's until it is settled, which an outage can put off for this long.
SETTLING = 20
# A start is noted a moment after the claim that a limit counts.
WINDOW = 0.85


def missing(history):
    """The attempts of accepted sends that have not ended."""
    ended = {(event.family, event.part, event.retries) for event in history("end")}
    expected = [(sent.family, *attempt) for sent in history("accepted") for attempt in sent.attempts]
    return [attempt for attempt in expected if attempt not in ended]


def _blows(history):
    """For each process, the faults that killed or froze it."""
    blows = defaultdict(list)
    for fault in history("fault"):
        for pid in fault.victims:
            blows[pid].append(fault)
    return blows


def _struck(event, blows):
    return any(fault.began - SETTLING <= event.at <= fault.at + 1 for fault in blows[event.pid])


def unexplained_repeats(history):
    """A repeat needs a death or a lost lease in its family, since a task that runs again sends its links again."""
    blows, starts = _blows(history), history("start")
    counts = Counter((event.family, event.part, event.retries) for event in starts)
    excused = {event.family for event in starts if _struck(event, blows)}
    return [attempt for attempt, count in counts.items() if count > 1 and attempt[0] not in excused]


def _runs(history):
    """Start and end events, less the time after a process was struck: by then the task is another worker's."""
    blows, open_runs, events = _blows(history), defaultdict(list), []
    for event in history():
        key = event.kind in ("start", "end") and (event.pid, event.family, event.part, event.retries)
        if event.kind == "start":
            open_runs[key].append(event)
        elif event.kind == "end":
            events.append((open_runs[key].pop(), event.at))
    events += [(start, float("inf")) for starts in open_runs.values() for start in starts]
    for start, end in events:
        if not any(fault.began <= start.at <= fault.at + 1 for fault in blows[start.pid]):
            end = min([end] + [fault.began for fault in blows[start.pid] if fault.began >= start.at])
            yield start
            yield SimpleNamespace(kind="end", at=end, tenant=start.tenant)


def caps_exceeded(history):
    by_tenant = defaultdict(list)
    for event in _runs(history):
        by_tenant[event.tenant].append(event)
    return [tenant for tenant, events in by_tenant.items() if most_at_once(events) > CAPS[tenant.partition("-")[0]]]


def rates_exceeded(history, slots):
    """A fault can hold up a start that was already admitted, so a window just after one may hold a few more."""
    faults, starts = history("fault"), history("start")
    calm = [event for event in starts if not any(fault.began <= event.at <= fault.at + 1 for fault in faults)]
    exceeded = []
    for events, spare in ((calm, 0), (starts, slots)):
        by_tenant = defaultdict(list)
        for event in events:
            by_tenant[event.tenant].append(event)
        exceeded += [
            tenant
            for tenant, own in by_tenant.items()
            if tenant.startswith("free") and most_in_window(own, WINDOW) > RATE + spare
        ]
        if most_in_window(events, WINDOW, lambda event: event.cost) > VENDOR_RATE + 3 * spare:
            exceeded.append("vendor")
    return exceeded


def check(history, stray_keys, slots):
    found = {
        "lost": missing(history),
        "repeated": unexplained_repeats(history),
        "over a cap": caps_exceeded(history),
        "over a rate": rates_exceeded(history, slots),
        "leaked": stray_keys,
    }
    return {kind: cases for kind, cases in found.items() if cases}
