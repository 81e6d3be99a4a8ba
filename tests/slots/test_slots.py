import os
import signal
import time
import uuid
from collections import Counter
from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pytest
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from celery_tenancy import ConfigurationError, NotFound, Slot, SlotProcessor
from celery_tenancy.app.extension import extension_of
from celery_tenancy.model.slots import timetable
from tests.harness.internals import package_keys
from tests.harness.processes import until
from tests.harness.simulation import skip_ahead

HOUR = 3600


def test_slot_counts():
    assert [timetable("", cycle, timedelta(minutes=5)).total for cycle in ("hour", " Day", "WEEK")] == [12, 288, 2016]


def test_owns_is_the_same_in_every_release():
    def owner(key):
        (index,) = [index for index in range(288) if Slot(index, 288).owns(key)]
        return index

    assert [owner(key) for key in (1, "1", "ann", uuid.UUID(int=5), b"x", ("a", 2))] == [278, 278, 229, 223, 15, 68]
    with pytest.raises(TypeError, match="A key must be"):
        Slot(0, 2).owns(object())


@pytest.mark.parametrize(("low", "high"), [(0, 1000), (-7, 5), (3, 3), (1, 2**63)])
def test_ranges_tile_their_span(low, high):
    ranges = [Slot(index, 24).range(low, high) for index in range(24)]
    assert (ranges[0][0], ranges[-1][1]) == (low, high)
    assert all(one[1] == other[0] for one, other in pairwise(ranges))
    uuids = [Slot(index, 24).uuid_range() for index in range(24)]
    assert (uuids[0][0].int, uuids[-1][1].int) == (0, 2**128 - 1)
    assert all(one[1] == other[0] for one, other in pairwise(uuids))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"every": 0}, r"must be positive.*Try every = timedelta\(minutes=5\)"),
        ({"every": -timedelta(minutes=1)}, "must be positive"),
        ({"cycle": "hour", "every": 7200}, r"longer than the cycle.*timedelta\(minutes=60\)"),
        ({"cycle": "hour", "every": timedelta(minutes=7)}, r"does not divide.*timedelta\(seconds=400\)"),
        ({"cycle": "dya"}, "Did you mean 'day'"),
        ({"process": SlotProcessor.process}, r"Add: def process\(self, item, slot\)"),
    ],
)
def test_a_wrong_processor_fails_at_registration(attributes, message):
    methods = {"name": "wrong", "fetch": lambda self, slot: (), "process": lambda self, item, slot: None}
    with pytest.raises(ConfigurationError, match=message):
        Celery(set_as_current=False).register_task(type("Wrong", (SlotProcessor,), {**methods, **attributes})())


class Recorder(SlotProcessor):
    name, cycle, every = "recorder", "day", HOUR

    def __init__(self):
        self.rows, self.failing, self.done, self.hooks = set(range(240)), Counter(), [], []

    def fetch(self, slot):
        return (row for row in sorted(self.rows) if slot.owns(row))

    def process(self, item, slot):
        if self.failing[item]:
            self.failing[item] -= 1
            raise OSError("planned")
        self.done.append((slot.cycle_number, item))

    def on_batch_start(self, slot):
        self.hooks.append((slot.cycle_number, slot.index, slot.total))

    def on_error(self, exc, item, slot):
        self.hooks.append(("error", item))

    def on_complete(self, slot):
        self.hooks.append(("complete", slot.processed))


class Keyed(Recorder):
    def key(self, item):
        return item


@pytest.fixture
def drive(make_fleet):
    """Registers a processor whose ``after(seconds)`` moves Redis's time on and ticks once."""

    def register(base=Keyed, config=None, **attributes):
        fleet = make_fleet(**(config or {}))
        processor = fleet.app.register_task(type("Driven", (base,), attributes)())

        def after(seconds):
            skip_ahead(extension_of(processor.app).store, seconds)
            before = len(processor.hooks)
            processor.apply(throw=True)
            return [hook[1] for hook in processor.hooks[before:] if isinstance(hook[0], int)]

        processor.after, processor.api = after, fleet.tenancy
        return processor

    return register


def test_duplicate_late_and_missed_ticks_neither_repeat_nor_skip(drive):
    ticks = [0, 0, HOUR - 60, 120, 0, 1.5 * HOUR, 0.5 * HOUR, 5 * HOUR, 0, 0]
    processor = drive()
    assert [processor.after(gap) for gap in ticks] == [[0], [], [], [1], [], [2], [3], [4, 5, 6], [7, 8], []]
    after_a_month = [processor.after(gap) for gap in [30 * 24 * HOUR] + [0] * 9]
    assert [index for ran in after_a_month for index in ran] == [*range(9, 24), *range(9)]


@pytest.mark.parametrize(
    ("zone", "eve"),
    [
        ("US/Eastern", "2031-03-08"),
        ("US/Eastern", "2031-11-01"),
        ("Europe/Berlin", "2031-03-29"),
        ("Europe/Berlin", "2031-10-25"),
    ],
)
def test_daylight_saving_changes_nothing(drive, zone, eve):
    processor = drive(config={"timezone": zone, "enable_utc": False})
    until_eve = datetime.fromisoformat(eve).replace(tzinfo=timezone.utc) - datetime.now(timezone.utc)
    ran = [processor.after(gap) for gap in [until_eve.total_seconds()] + [HOUR] * 71]
    assert ran == [[index] for index in range(24)] * 3


def test_rows_come_and_go_a_slot_fails_and_the_count_changes(drive):
    processor = drive()
    processor.rows = set(range(10_000))
    flaky = next(row for row in range(1000, 10_000) if Slot(3, 24).owns(row))
    processor.failing[flaky] = 2
    for hour in range(24):
        processor.after(HOUR)
        processor.rows = (processor.rows - set(range(hour * 40, hour * 40 + 40))) | {20_000 + hour}
        if hour == 10:
            type(processor).every = 2 * HOUR
    counts = Counter(item for _, item in processor.done)
    assert {counts[row] for row in range(1000, 10_000)} == set(counts.values()) == {1}
    assert processor.hooks.count((0, 3, 24)) == 3
    assert [processor.after(HOUR) for _ in range(3)] == [[0], [], [1]]
    assert processor.hooks[-1] == (1, 1, 12)


@pytest.mark.parametrize("base", [Keyed, Recorder])
def test_a_failing_item_is_tried_three_more_times_and_holds_up_nothing(drive, base):
    processor = drive(base, cycle=2.4, every=0.1, run_once=True)
    doomed = next(row for row in range(240) if Slot(0, 24).owns(row))
    processor.failing[doomed] = 4
    for _ in range(24):
        processor.after(0.1)
    assert sorted(item for _, item in processor.done) == sorted(processor.rows - {doomed})
    assert processor.hooks.count(("error", doomed)) == 4
    (info,) = processor.api.slots()
    assert [(each.index, each.tries, each.error) for each in info.failed] == [(0, 4, "OSError: 'planned'")]
    with pytest.raises(NotFound, match="Slot 1 of recorder has not failed"):
        processor.api.retry_slots("recorder", 1)
    with_failure = package_keys(processor.app.backend.client)
    assert processor.api.retry_slots("recorder", 0) == 1
    assert processor.after(0) == [0]
    assert ((0, doomed) in processor.done, processor.api.slots()[0].failed) == (True, [])
    # The keys of the slot's finished items go with its failure.
    assert len(with_failure - package_keys(processor.app.backend.client)) == (base is Keyed)


def test_a_fetch_that_fails_is_tried_at_the_next_tick(drive):
    def fetch(self, slot):
        yield 1
        if not self.hooks.count(("error", None)):
            raise OSError("the database is away")
        yield 2

    processor = drive(fetch=fetch)
    assert [processor.after(0) for _ in range(3)] == [[0], [0], []]
    assert processor.done == [(0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("attributes", "slots"), [({"run_once": True}, 24), ({"should_stop": lambda self, slot: slot.processed >= 30}, 3)]
)
def test_a_finished_processor_stays_finished_until_it_is_reset(drive, attributes, slots):
    processor = drive(fetch=lambda self, slot: range(*slot.range(0, 240)), **attributes)
    assert sum(len(processor.after(HOUR)) for _ in range(40)) == slots
    assert [hook for hook in processor.hooks if hook[0] == "complete"] == [("complete", slots * 10)]
    assert processor.api.slots()[0].finished
    processor.api.reset_slots("recorder")
    assert processor.after(0) == [0]


def test_pause_and_lag(drive):
    processor = drive()
    assert not processor.api.slots()[0].started
    assert any("Beat does not drive" in finding.problem for finding in processor.api.doctor())
    processor.after(0)
    processor.api.pause_slots("recorder")
    assert processor.after(3 * HOUR) == []
    (info,) = processor.api.slots()
    assert (info.paused, info.index, round(info.lag / HOUR)) == (True, 1, 2)
    processor.api.resume_slots("recorder")
    assert processor.after(0) == [1, 2, 3]


def covered(fleet):
    return Counter(event.item for event in fleet.history("item", cycle=0))


def test_two_beats_and_two_workers_run_each_slot_once(any_fleet):
    fleet = any_fleet(slots={"cycle": 2.4, "every": 0.1, "items": 200, "sends": True})
    fleet.workers(2)
    fleet.beat()
    fleet.beat()
    fleet.wait("slot", cycle=1)
    assert [event.slot for event in fleet.history("slot", cycle=0)] == list(range(24))
    assert covered(fleet) == Counter(range(200))
    assert {event.tenant for event in fleet.wait("start", 200)} == {"acme"}


def test_slots_advance_though_beat_restarts_before_every_tick(make_fleet):
    fleet = make_fleet(slots={"cycle": "day", "every": HOUR, "items": 24})
    fleet.worker()
    for expected, hours in ((1, 1), (2, 5), (5, 0), (7, 0)):
        beat = fleet.beat()
        until(lambda expected=expected: (info := fleet.tenancy.slots()[0]).index == expected and not info.running)
        beat.kill()
        skip_ahead(extension_of(fleet.sweep.app).store, hours * HOUR)
    assert [event.slot for event in fleet.history("slot")] == list(range(7))


@pytest.mark.parametrize("key", [True, False])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_slot_that_is_cut_short_skips_nothing(make_fleet, key, ending):
    options = {"cycle": 0.2, "every": 0.1, "items": 300, "seconds": 0.01, "run_once": True, "key": key}
    fleet = make_fleet(slots=options, tenancy_lease=1)
    first = fleet.worker()
    fleet.beat()
    fleet.beat()
    fleet.wait("item", 20)
    first.signal(ending)
    first.popen.wait(30)
    assert not fleet.history("item", slot=1)
    fleet.worker()
    fleet.wait("complete")
    repeats = covered(fleet).total() - 300
    assert set(covered(fleet)) == set(range(300))
    assert repeats >= 20 if not key else repeats <= (0 if ending == signal.SIGTERM else 3)


def with_a_fatal_item(project):
    sweep = project.app.tasks["sweep"]
    process, fatal = sweep.process, next(item for item in range(10, 40) if Slot(0, 2).owns(item))

    def process_or_die(item, slot):
        if item == fatal and not project.is_open("mended"):
            project.note("fatal", item=item)
            time.sleep(60) if sweep.time_limit or sweep.soft_time_limit else os.kill(os.getpid(), signal.SIGKILL)
        process(item, slot)

    sweep.process = process_or_die
    vars(sweep).update(project.config["limit"])


@pytest.mark.parametrize(
    ("key", "limit"), [(True, {}), (False, {}), (True, {"time_limit": 0.7}), (False, {"soft_time_limit": 0.3})]
)
def test_an_item_that_ends_every_pass_fails_only_its_slot(make_fleet, key, limit):
    options = {"cycle": 0.2, "every": 0.1, "items": 40, "run_once": True, "key": key}
    fleet = make_fleet(slots=options, limit=limit, extend=f"{__name__}:with_a_fatal_item")
    fleet.worker(pool="prefork", size=1)
    fleet.beat()
    fleet.wait("complete", timeout=40)
    (fatal,) = {event.item for event in fleet.history("fatal")}
    assert [(each.index, each.tries) for each in fleet.tenancy.slots()[0].failed] == [(0, 4)]
    assert any(each.level == "error" and "1 slot of 'sweep' failed" in each.problem for each in fleet.tenancy.doctor())
    assert {item for item in range(40) if Slot(1, 2).owns(item)} <= set(covered(fleet))
    if key:
        assert set(covered(fleet)) == set(range(40)) - {fatal}
        assert max(covered(fleet).values()) <= 2
    fleet.open("mended")
    fleet.tenancy.retry_slots("sweep")
    until(lambda: len(covered(fleet)) == 40 and not (info := fleet.tenancy.slots()[0]).failed + info.retrying)


def test_a_slot_with_keys_may_be_longer_than_the_soft_time_limit(drive):
    def process(self, item, slot):
        if len(self.done) == len(self.hooks):
            raise SoftTimeLimitExceeded
        self.done.append(item)

    processor = drive(process=process, fetch=lambda self, slot: range(8))
    for _ in range(7):
        with pytest.raises(SoftTimeLimitExceeded):
            processor.after(0)
    processor.after(0)
    (info,) = processor.api.slots()
    assert (processor.done, info.index, info.failed, info.retrying) == (list(range(8)), 1, [], [])


def test_redbeat_drives_it(make_fleet):
    fleet = make_fleet(slots={"cycle": 0.4, "every": 0.1, "items": 20, "run_once": True})
    fleet.worker()
    fleet.beat("-S", "redbeat.RedBeatScheduler", redbeat_redis_url=fleet.redis.url)
    fleet.wait("complete")
    assert covered(fleet) == Counter(range(20))


def test_ticks_do_not_pile_up_with_no_worker(make_fleet):
    fleet = make_fleet(slots={"cycle": 1, "every": 0.02, "items": 1})
    fleet.beat()
    # Only beat calls scripts meanwhile, at least one for each tick.
    until(lambda: fleet.redis.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0) > 30)
    assert fleet.tenancy.queue("celery").waiting == 1
