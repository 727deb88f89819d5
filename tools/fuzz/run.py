"""Fuzz one parser with atheris: python -m tools.fuzz.run TARGET [SECONDS | FILE]

With a file, it tries only that input. What fails is saved in the folder `fuzz-findings`.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pubsub_udp"]):
    from tools.fuzz.targets import TARGETS, captures

HANG = 10  # seconds for one input
# Atheris never frees the result of a comparison. In the capture readers those are arrays, about 35 KB for
# each input, so a new process takes over the corpus before they reach the limit on memory.
CAPTURES_PER_PROCESS = 10_000


def fuzz(target: Callable[[bytes], None], arguments: list[str]) -> None:
    atheris.Setup(arguments, target)
    atheris.Fuzz()


def main() -> None:
    name, extent = sys.argv[1], (sys.argv[2:] or ["600"])[0]
    target, seeds = TARGETS[name]
    if not extent.isdigit():
        target(Path(extent).read_bytes())
        return
    Path("fuzz-findings").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        arguments = [name, corpus, f"-timeout={HANG}", "-max_len=4096", "-rss_limit_mb=2048"]
        arguments.append(f"-artifact_prefix=fuzz-findings/{name}-")
        if target is captures:
            arguments.append(f"-runs={CAPTURES_PER_PROCESS}")
        end = time.monotonic() + int(extent)
        while (seconds := round(end - time.monotonic())) > 0:
            process = multiprocessing.get_context("fork").Process(
                target=fuzz, args=(target, [*arguments, f"-max_total_time={seconds}"])
            )
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"fuzzing {name} ended with status {process.exitcode}")


if __name__ == "__main__":
    main()
