"""Fuzzes one parser with atheris: python -m tools.fuzz.run TARGET [SECONDS | FILE]

With a file, it tries only that input. What fails is saved in the folder `fuzz-findings`.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pubsub_udp"]):
    from tools.fuzz.targets import TARGETS

HANG = 10  # seconds for one input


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
        options = [f"-max_total_time={extent}", f"-timeout={HANG}", "-max_len=4096", "-rss_limit_mb=2048"]
        atheris.Setup([name, corpus, *options, f"-artifact_prefix=fuzz-findings/{name}-"], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
