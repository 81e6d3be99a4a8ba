"""A few seeds of each kind. ``python -m tests.promises`` runs thousands."""

import pytest

from .generate import KINDS, scenario_of
from .trial import try_out


# In 96, a long task holds up those that were claimed ahead. In 520, a clear by task frees blocked tasks. In 1836, a
# tenant's overrides end at different times. In 855, a wake-up goes to a frozen worker. In 1812, a rate is set between
# a task's claim and its start.
@pytest.mark.parametrize("seed", [*range(len(KINDS)), 96, 520, 855, 1812, 1836])
def test_a_seed_keeps_every_promise(redis_server, seed):
    trial = try_out(scenario_of(seed), redis_server)
    assert not trial.broken, trial.account()
    assert trial.play.runs
