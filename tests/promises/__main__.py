"""Runs many seeds: ``python -m tests.promises --seeds 2000``."""

import argparse
import os
import signal
import sys
import tempfile
import traceback
from collections import defaultdict

from tests.harness.servers import RedisServer

from .generate import KINDS, scenario_of
from .trial import try_out


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.promises", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--kind", choices=sorted({kind.__name__ for kind in KINDS}), help="skip the other seeds")
    parser.add_argument("--events", type=int, default=25, help="how many to show, if a single seed is run and fails")
    options = parser.parse_args()
    # So that a run that is cut short still stops its Redis, and says how far it got.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed, parts, starts = defaultdict(list), [], 0
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder)
        try:
            for seed in range(options.first, options.first + options.seeds):
                scenario = scenario_of(seed)
                if options.kind not in (None, scenario.kind):
                    continue
                try:
                    trial = try_out(scenario, server)
                except Exception:
                    failed["An error"].append(seed)
                    print(f"seed {seed}, {scenario}\n{traceback.format_exc(-4)}", flush=True)
                    continue
                starts += len(trial.play.runs)
                if trial.broken:
                    failed[trial.broken.promise].append(seed)
                    text = trial.account(options.events) if options.seeds == 1 else trial.broken
                    print(f"seed {seed} ({scenario.kind}): {text}", flush=True)
                else:
                    parts.append(trial.part)
        except KeyboardInterrupt:
            print(f"Stopped at seed {seed}.")
        finally:
            server.kill()
    seconds = sum(os.times()[:4])
    total = len(parts) + sum(map(len, failed.values()))
    print(f"{len(parts)} of {total} seeds kept every promise: {starts} starts, in {seconds:.0f} s of CPU.")
    if parts:
        print(f"They did {sum(parts) / len(parts):.1%} of what the reference did, and at least {min(parts):.1%}.")
    for promise, seeds in failed.items():
        print(f"{promise}: {' '.join(map(str, seeds))}")
    if failed and options.seeds > 1:
        print("For an account of one: --seeds 1 --first SEED")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
