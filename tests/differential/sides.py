"""Running the three sides, and comparing them."""

import contextlib
import itertools
import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from tests.harness.processes import Process
from tests.harness.servers import RedisServer

from .differences import BACKLOGS, EVERYWHERE


def play_all(folder, scenarios):
    """For each side and scenario, its aspects."""
    observed, players = {side: {} for side in ("plain", *BACKLOGS)}, []
    with contextlib.ExitStack() as stack:
        for side, site in itertools.product(observed, {each.site for each in scenarios}):
            own, names = Path(folder, side, site), [each.name for each in scenarios if each.site == site]
            server = RedisServer(own)
            stack.callback(server.kill)
            command = [sys.executable, "-m", "tests.differential.play", side, site, server.url, own, *names]
            # Celery keeps the names of stamps in a set.
            player = Process(command, own / "play.log", {"PYTHONHASHSEED": "0"})
            stack.callback(player.kill)
            players.append((side, player))
        for side, player in players:
            assert player.popen.wait() == 0, player.log()
            observed[side].update(json.loads(player.log_path.with_name("observed.json").read_text()))
    return observed


def differing(observed, scenario, backlog):
    """For each aspect that differs, its value on plain Celery and on the backlog."""
    plain, ours = observed["plain"][scenario.name], observed[backlog][scenario.name]
    pairs = {aspect: (plain.get(aspect), ours.get(aspect)) for aspect in sorted({*plain, *ours})}
    return {aspect: pair for aspect, pair in pairs.items() if pair[0] != pair[1]}


def covers(difference, backlog, aspect):
    return backlog in difference.backlogs and any(fnmatchcase(aspect, each) for each in difference.aspects)


def unexplained(observed, scenario, backlog):
    declared = (*EVERYWHERE, *scenario.differs)
    return {
        aspect: pair
        for aspect, pair in differing(observed, scenario, backlog).items()
        if not any(covers(each, backlog, aspect) for each in declared)
    }


def describe(pairs, width=400):
    return "".join(
        f"\n  {aspect}\n    plain: {str(plain)[:width]}\n    here:  {str(ours)[:width]}"
        for aspect, (plain, ours) in pairs.items()
    )
