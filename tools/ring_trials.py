"""Runs seeds of the simulated ring: python tools/ring_trials.py FIRST COUNT"""

import argparse
import sys

from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.sim.ring_trial import RingTrial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1, help="with 1, the run is narrated")
    arguments = parser.parse_args()
    failed = []
    for seed in range(arguments.first, arguments.first + arguments.count):
        trial = RingTrial(seed)
        try:
            trial.run()
        except (BrokenPromise, TimeoutError) as error:
            failed.append(seed)
            print(f"seed {seed}: {error}"[:400], flush=True)
        except Exception as error:
            error.add_note(f"in seed {seed}")
            raise
        finally:
            if arguments.count == 1:
                print(*trial.story, sep="\n")
    print(f"{arguments.count - len(failed)} of {arguments.count} seeds kept every promise")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
