"""Run one process of a benchmark: `worker SYSTEM ROLE HOST PORT [JOB]`.

SIGUSR1 asks a client how far it is.
"""

import json
import resource
import signal
import sys
from importlib import import_module

from tools.bench.job import Job, Tally


def main(system: str, role: str, host: str, port: str, *job: str) -> None:
    arguments: list[object] = [host, int(port), *(Job(**json.loads(each)) for each in job)]
    if role in ("publish", "subscribe", "collect"):
        tally = Tally()
        signal.signal(signal.SIGUSR1, lambda *_: tally.report("progress"))
        arguments.append(tally)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    getattr(import_module(f"tools.bench.systems.{system}"), role)(*arguments)
    sys.stdin.read()  # until it is ended, since Python's exit would take a core from runs that are not over


if __name__ == "__main__":
    main(*sys.argv[1:])
