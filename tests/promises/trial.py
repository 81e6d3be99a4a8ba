"""One scenario, played on the reference and on the real fleet, and judged."""

import logging
import math
from dataclasses import dataclass

from .broken import Broken
from .judge import Judge
from .play import Play
from .real import RealFleet


@dataclass
class Trial:
    play: Play
    #: What it got done, over what the reference did.
    part: float = 0
    broken: Broken | None = None

    def account(self, events=25):
        lines = [f"{at:>8} {' '.join(map(str, details))}" for at, *details in self.play.log[-events:]]
        return "\n".join([str(self.broken), f"  {self.play.scenario}", "  The last events:", *lines])


def try_out(scenario, server):
    """``server`` is emptied first."""
    server.client.flushall()
    judge, fleet = Judge(scenario), RealFleet(scenario, server)
    reference, trial = judge.reference(), Trial(Play(scenario, fleet, judge))
    logging.disable(logging.ERROR)
    try:
        with fleet.running():
            trial.part = judge.at_the_end(trial.play.to_the_end(judge.deadline(reference)), reference)
    except Broken as broken:
        trial.broken = broken
    finally:
        logging.disable(logging.NOTSET)
    return trial


def play_out(scenario, server, until=math.inf):
    """On the real fleet alone, for a scenario that is too big for the reference."""
    with RealFleet(scenario, server).running() as fleet:
        return Play(scenario, fleet).to_the_end(until)
