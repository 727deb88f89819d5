"""`demo` without a topology: real processes on a lossy link, and that loss measured from a capture."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Final, cast

import click

from pubsub_udp.cli.analyze import print_report
from pubsub_udp.cli.analyze_needs import require_analysis
from pubsub_udp.errors import PubSubError

TOPIC: Final = "sensors/demo"
RATE: Final = 1000  # messages a second: slow enough that most travel in a datagram of their own
PATIENCE: Final = 60.0

Process = subprocess.Popen[bytes]


def show_loss(messages: int, loss: float, pcap: str | None) -> None:
    require_analysis()
    from pubsub_udp.analysis import analyze

    with tempfile.TemporaryDirectory() as folder:
        capture = pcap or str(Path(folder, "broker.pcap"))
        broker, caused = _exchange(messages, loss, capture, Path(folder))
        click.echo("Analysing the broker's capture with Spark ...\n")
        report = analyze([capture])
    print_report(report)
    _compare(report["links"], broker, caused)


def _exchange(messages: int, loss: float, capture: str, folder: Path) -> tuple[str, dict[str, Any]]:
    """Returns the broker's address, and the relay's counts."""
    sent = b"".join(b"reading %d\n" % number for number in range(1, messages + 1))
    (folder / "sent").write_bytes(sent)
    with ExitStack() as stack:
        broker = stack.enter_context(_start("broker", "--listen", "127.0.0.1:0", "--pcap", capture))
        broker_address = _await_line(broker, "listening on ")
        relay = stack.enter_context(
            _start("relay", "127.0.0.1:0", broker_address, f"--loss={loss}", "--json")
        )
        via = _await_line(relay, "listening on ")
        click.echo(f"A broker is at {broker_address}, behind a relay at {via} that drops {loss:g}% each way.")

        output = stack.enter_context((folder / "received").open("wb"))
        subscriber = stack.enter_context(
            _start("sub", TOPIC, "-b", via, "--name", "subscriber", f"-C{messages}", stdout=output)
        )
        _await_line(subscriber, "subscribed to ")
        click.echo(f"Publishing {messages:,} messages, {RATE:,} a second ...")
        publisher = stack.enter_context(
            _start("pub", TOPIC, "-b", via, "--name", "publisher", f"-lf{folder / 'sent'}", f"--rate={RATE}")
        )
        _finish(publisher, "publisher", PATIENCE + 2 * messages / RATE)
        _finish(subscriber, "subscriber", PATIENCE)
        relay.terminate()
        caused = json.loads(_finish(relay, "relay", PATIENCE))
    if (folder / "received").read_bytes() != sent:
        raise PubSubError("the subscriber's output differs from what was published")
    click.echo(f"All {messages:,} arrived, in order and once each.")
    return broker_address, caused


@contextmanager
def _start(*arguments: str, stdout: IO[bytes] | int = subprocess.PIPE) -> Iterator[Process]:
    command = [sys.executable, "-m", "pubsub_udp", *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def _await_line(process: Process, start: str) -> str:
    line = ""
    for raw in cast(IO[bytes], process.stderr):
        line = raw.decode(errors="replace").strip()
        if line.startswith(start):
            return line.removeprefix(start)
    raise PubSubError(f"a process of the demo did not start: {line}")


def _finish(process: Process, role: str, timeout: float) -> bytes:
    try:
        output, complaints = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise PubSubError(f"the {role} did not finish within {timeout:g} s") from None
    if process.returncode:
        raise PubSubError(f"the {role} ended with status {process.returncode}: {complaints.decode().strip()}")
    return output


def _compare(links: list[dict[str, Any]], broker: str, caused: dict[str, Any]) -> None:
    click.echo(f"\n{'Datagrams lost':<18}{'measured from the capture':>28}{'caused by the relay':>26}")
    for title, end, direction in (
        ("to the broker", "dst", "to_target"),
        ("from the broker", "src", "to_clients"),
    ):
        ours = [link for link in links if link[end] == broker]
        measured = _share(sum(link["lost"] or 0 for link in ours), sum(link["sent"] for link in ours))
        real = _share(caused[direction]["dropped"], caused[direction]["received"])
        click.echo(f"{title:<18}{measured:>28}{real:>26}")


def _share(lost: int, sent: int) -> str:
    return f"{lost:,} of {sent:,} ({lost / max(sent, 1):.2%})"
