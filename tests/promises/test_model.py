"""A few seeds of each kind. ``python -m tests.promises`` runs thousands."""

import pytest

from .generate import KINDS, scenario_of
from .trial import try_out


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_a_seed_keeps_every_promise(redis_server, seed):
    trial = try_out(scenario_of(seed), redis_server)
    assert not trial.broken, trial.account()
    assert trial.play.runs
