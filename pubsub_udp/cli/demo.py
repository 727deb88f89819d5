"""`pubsub-udp demo`"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Final, cast

import click
from click.core import ParameterSource

from pubsub_udp.cli import exits
from pubsub_udp.cli.analyze import print_report, require_analysis
from pubsub_udp.cli.options import Number
from pubsub_udp.cli.running import run
from pubsub_udp.cli.topology.files import example_names, read_cases
from pubsub_udp.cli.topology.lesson import play_all
from pubsub_udp.errors import PubSubError
from pubsub_udp.routing.router import MODELS

TOPIC: Final = "sensors/demo"
RATE: Final = 1000  # messages a second: slow enough that most travel in a datagram of their own
PATIENCE: Final = 60.0

Process = subprocess.Popen[bytes]


@click.command()
@click.option("--messages", metavar="N", type=click.IntRange(1, 1_000_000), default=3000, show_default=True)
@click.option("--loss", metavar="PERCENT", type=Number(0, 30), default=5.0, show_default=True)
@click.option(
    "--pcap", metavar="FILE", type=click.Path(dir_okay=False), help="Keep the broker's capture here."
)
@click.option(
    "--topology",
    metavar="FILE",
    help=f"Play a network of brokers instead: a JSON or TOML file, or one of {', '.join(example_names())}.",
)
@click.option("--routing", type=click.Choice(list(MODELS)), help="Overrule the topology's model.")
@click.option("--no-covering", is_flag=True, help="Play the topology without covering.")
@click.option("--no-pause", is_flag=True, help="On a terminal too, do not wait between its steps.")
@click.pass_context
def demo(
    context: click.Context,
    messages: int,
    loss: float,
    pcap: str | None,
    topology: str | None,
    routing: str | None,
    no_covering: bool,
    no_pause: bool,
) -> int:
    """Send messages over a lossy link, check that all arrive, and measure the loss from a capture.

    With --topology, start a network of brokers and show its routing step by step.

    \b
    Examples:
      pubsub-udp demo --loss 20 --pcap demo.pcap
      pubsub-udp demo --topology six-brokers --routing flood
    """
    if topology is None:
        _refuse(context, ("routing", "no_covering", "no_pause"), "needs --topology")
        _show_loss(messages, loss, pcap)
        return exits.DONE
    _refuse(context, ("messages", "loss", "pcap"), "does not go with --topology")
    cases = read_cases(topology)
    return run(lambda: play_all(cases, routing, no_covering, not no_pause), verbose=False)


def _refuse(context: click.Context, options: Sequence[str], why: str) -> None:
    for name in options:
        if context.get_parameter_source(name) != ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} {why}")


def _show_loss(messages: int, loss: float, pcap: str | None) -> None:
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
