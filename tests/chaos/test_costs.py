"""The check of true costs, on made-up histories."""

import pytest

from .costs import BUDGET
from .test_checker import Story


def story_of(true, known_at, next_at):
    story = Story()
    story.note("cost start", 1, attempt=0, admitted=1, worker="a", estimate=2, true=true)
    story.note("cost known", known_at, attempt=0)
    story.note("cost start", next_at, attempt=1, admitted=next_at, worker="b", estimate=1, true=1)
    return story


@pytest.mark.parametrize(
    ("true", "known_at", "next_at", "is_overspent"),
    [
        (BUDGET - 1, 1.1, 1.5, False),
        (BUDGET, 1.1, 1.5, True),
        (BUDGET, 1.6, 1.5, False),
        (BUDGET, 1.1, 2.01, False),
        (3 * BUDGET, 1.1, 3.99, True),
        (3 * BUDGET, 1.1, 4.01, False),
    ],
)
def test_a_start_must_wait_out_the_costs_that_are_known(true, known_at, next_at, is_overspent):
    assert story_of(true, known_at, next_at).found == ({"overspent"} if is_overspent else set())


@pytest.mark.parametrize("fault", ["lost writes", "paused"])
def test_a_report_that_may_have_been_lost_counts_for_nothing(fault):
    story = story_of(BUDGET, 1.1, 1.5)
    story.note(fault, began=0, until=5, worker="a")
    assert not story.found
