"""The check of keys, on made-up histories."""

import pytest

from .facts import Facts
from .keys import broken_keys
from .test_checker import Story


@pytest.mark.parametrize(
    ("task", "runs", "finding"),
    [
        ("ordered", [(0, 1), (1, 2)], None),
        ("ordered", [(1, 1), (0, 2)], "before the last run of 0"),
        ("ordered", [(0, 1), (1, 1.2)], "before 0 had ended"),
        ("ordered", [(0, 1)], "1 never finished"),
        ("unique", [(0, 1)], None),
        ("unique", [(0, 1), (1, 1.2)], "before 0 had ended"),
        ("unique", [(0, 0.1)], "after the last send"),
        ("debounce", [(1, 0.9)], None),
        ("debounce", [(0, 0.4), (1, 1)], None),
        ("debounce", [(1, 0.89)], "before it was due"),
        ("debounce", [(0, 0.39), (1, 1)], "before it was due"),
        ("debounce", [(0, 0.7), (1, 1)], "before 0 had ended"),
        ("debounce", [(0, 1)], "arguments of the last send"),
    ],
)
def test_findings(task, runs, finding):
    story = Story()
    for number in range(2):
        story.note("key send", number / 2, task=task, key=0, number=number, began=number / 2)
    for number, at in runs:
        story.note("key start", at, task=task, key=0, number=number, attempt=number, admitted=at, worker="a")
        story.note("key end", at + 0.5, attempt=number, is_last=True)
    assert [finding in each for each in broken_keys(Facts(story.events))] == [True] * bool(finding)
    story.note("lost writes", began=0, until=5)
    assert list(broken_keys(Facts(story.events))) == []


@pytest.mark.parametrize("first", ["key send", "key send raised"])
@pytest.mark.parametrize(("at", "is_early"), [(0.99, True), (1, False)])
def test_a_debounce_that_is_never_quiet_starts_at_its_max_wait(first, at, is_early):
    story = Story()
    for number, kind in enumerate([first, "key send", "key send", "key send"]):
        story.note(kind, number * 0.3, task="debounce", key=0, number=number, began=number * 0.3)
    story.note("key start", at, task="debounce", key=0, number=3, attempt=0, admitted=at, worker="a")
    assert bool(list(broken_keys(Facts(story.events)))) == is_early
