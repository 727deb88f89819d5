"""Runs seeds of the whole simulated system. With one seed, it replays that and tells what happened."""

import argparse
import os
import sys
import traceback
from collections import Counter
from multiprocessing import Pool

from pubsub_udp.sim.hunt.trial import Trial
from pubsub_udp.sim.promises import BrokenPromise


def attempt(seed):
    trial = Trial(seed)
    try:
        trial.run()
    except BrokenPromise as error:
        return seed, trial.plan.shape, str(error)
    except Exception:
        return seed, trial.plan.shape, traceback.format_exc(limit=-2)
    return seed, trial.plan.shape, None


def replay(seed):
    trial = Trial(seed)
    print(trial.plan)
    try:
        trial.run()
    finally:
        print(*(trial.scene.mishaps.story if trial.scene else ()), sep="\n", flush=True)
    print("every promise was kept")


def soak(seeds, jobs):
    shapes, failures = Counter(), 0
    with Pool(jobs) as pool:
        for seed, shape, failure in pool.imap_unordered(attempt, seeds, 10):
            shapes[shape] += 1
            if failure:
                failures += 1
                print(f"python tools/soak.py --seed {seed}  # {shape}: {failure[:500]}", flush=True)
            if shapes.total() % 500 == 0:
                print(f"{shapes.total():,} seeds so far", file=sys.stderr)
    print(f"{failures} of {shapes.total():,} seeds broke a promise; they were {dict(shapes)}")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this one")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if arguments.seed is not None:
        return replay(arguments.seed)
    return bool(soak(range(arguments.first, arguments.first + arguments.count), arguments.jobs))


if __name__ == "__main__":
    sys.exit(main())
