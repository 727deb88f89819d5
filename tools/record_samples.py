"""Record the sample captures again, from real nodes on loopback.

Usage: record_samples.py FOLDER [NAME]...
"""

import gzip
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

import trio

from pubsub_udp.cli.demo_incident import stage_incident
from pubsub_udp.wire.header import DEFAULT_PORT

COMMAND: Final = [sys.executable, "-m", "pubsub_udp"]
TOPIC: Final = "sensors/a/temp"
PATIENCE: Final = 60
LISTEN: Final = f"--listen=127.0.0.1:{DEFAULT_PORT}"  # scapy knows the protocol only by this port.


class Sample(NamedTuple):
    messages: int
    faults: Sequence[str] = ()  # of a relay between the clients and the broker
    client_options: Sequence[str] = ()


SAMPLES: Final = {
    "clean": Sample(20),
    "lossy": Sample(100, faults=["--loss=10", "--delay=5", "--seed=1"]),
    "classic": Sample(3, client_options=["--classic"]),
}


def record(sample: Sample, path: Path) -> None:
    lines = "".join(f"{20 + number / 10:.1f}\n" for number in range(sample.messages))
    with ExitStack() as stack:
        _, address = stack.enter_context(started("listening on ", "broker", LISTEN, f"--pcap={path}"))
        if sample.faults:
            relay = started("listening on ", "relay", "127.0.0.1:0", address, *sample.faults)
            _, address = stack.enter_context(relay)
        options = [TOPIC, "--broker", address, *sample.client_options]
        run("topic", "create", *options, "--name=admin")
        subscriber, _ = stack.enter_context(
            started("subscribed to ", "sub", *options, "--name=display", f"-C{sample.messages}")
        )
        run("pub", *options, "--name=probe", "-l", "--rate=100", stdin=lines)
        if subscriber.communicate(timeout=PATIENCE)[0] != lines:
            sys.exit(f"{path}: the subscriber's output differs from what was published")


def record_incident(path: Path) -> None:
    """Record the demo's incident. Its payloads are zeros, so the file is compressed."""
    with started("listening on ", "broker", LISTEN, "--name=hub", f"--pcap={path}") as (_, address):
        trio.run(stage_incident, address)
    path.with_suffix(".pcap.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


@contextmanager
def started(ready: str, *arguments: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Start a process, and yield it with the rest of the line in which it says that it is ready."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*COMMAND, *arguments], stdout=pipe, stderr=pipe, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if line.startswith(ready):
                    break
            else:
                sys.exit(f"`{arguments[0]}` did not start: {line.strip()}")
            yield process, line.removeprefix(ready).strip()
        finally:
            process.terminate()
            process.wait(PATIENCE)


def run(*arguments: str, stdin: str = "") -> None:
    result = subprocess.run(
        [*COMMAND, *arguments], input=stdin, capture_output=True, text=True, timeout=PATIENCE
    )
    if result.returncode:
        sys.exit(f"`{arguments[0]}` failed: {result.stderr.strip()}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    recorders = {name: partial(record, sample) for name, sample in SAMPLES.items()} | {
        "incident": record_incident
    }
    for name in sys.argv[2:] or recorders:
        recorders[name](folder / f"{name}.pcap")
        print(f"recorded {name} in {folder}")
