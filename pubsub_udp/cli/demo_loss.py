"""`demo` without a topology shows what repair buys on a lossy link, its measured loss, and a verdict."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Final, cast

import click

from pubsub_udp.cli import demo_incident as incident
from pubsub_udp.cli import exits
from pubsub_udp.cli.analyze import print_report
from pubsub_udp.cli.analyze_needs import require_analysis
from pubsub_udp.cli.demo_readings import MODES, PATIENCE, RATE, client_names, exchange_readings
from pubsub_udp.cli.running import run
from pubsub_udp.errors import PubSubError

ROUND_TRIP_MS: Final = 100

Process = subprocess.Popen[bytes]


def show_loss(messages: int, loss: float, pcap: str | None) -> int:
    require_analysis()
    from pubsub_udp.analysis import analyze

    latencies: dict[str, list[float]] = {}
    faults = f"--loss={loss}", f"--delay={ROUND_TRIP_MS / 2}"
    with tempfile.TemporaryDirectory() as folder:
        capture = pcap or str(Path(folder, "broker.pcap"))
        with (
            _listening("broker", "--listen", "127.0.0.1:0", "--pcap", capture) as (_, broker),
            _listening("relay", "127.0.0.1:0", broker, *faults, "--json") as (relay, via),
        ):
            click.echo(
                f"A broker is at {broker}, behind a relay at {via}:"
                f" {ROUND_TRIP_MS} ms round trip, {loss:g}% loss each way.\n"
                f"Publishing {messages:,} messages, {RATE:,} a second, both with and without repair ..."
            )
            if status := run(lambda: exchange_readings(via, messages, latencies), verbose=False):
                return status
            caused = _stop_relay(relay)
        click.echo(f"All {messages:,} arrived both times, in order and once each.")
        click.echo("Analysing the broker's capture ...\n")
        report = analyze([capture])
    print_report(report)
    _compare_loss(report["links"], broker, caused)
    _compare_repair(report["links"], latencies)
    return _show_incident()


def _show_incident() -> int:
    from pubsub_udp.analysis import analyze
    from pubsub_udp.cli.analyze_terminal import Terminal

    click.echo(
        f"\nNow an incident. Two subscribers get {incident.RATE} messages a second. For {incident.LENGTH} s,"
        f' the link to "{incident.VICTIM}" carries only {incident.SHARE:.0%} of that.'
    )
    with tempfile.TemporaryDirectory() as folder:
        capture = str(Path(folder, "broker.pcap"))
        with _listening("broker", "--listen", "127.0.0.1:0", "--pcap", capture) as (_, broker):
            if status := run(lambda: incident.stage_incident(broker), verbose=False):
                return status
        click.echo("From the broker's capture alone, analyze says:\n")
        Terminal(all_rows=False).show_verdicts(analyze([capture]))
    return exits.DONE


@contextmanager
def _listening(*arguments: str) -> Iterator[tuple[Process, str]]:
    """Run a verb, and yield its process and the address that it listens on."""
    command = [sys.executable, "-m", "pubsub_udp", *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            yield process, _await_line(process, "listening on ")
        finally:
            process.terminate()


def _await_line(process: Process, start: str) -> str:
    line = ""
    for raw in cast(IO[bytes], process.stderr):
        line = raw.decode(errors="replace").strip()
        if line.startswith(start):
            return line.removeprefix(start)
    raise PubSubError(f"a process of the demo did not start: {line}")


def _stop_relay(relay: Process) -> Any:
    """Stop the relay, and return its counts."""
    relay.terminate()
    try:
        output, complaints = relay.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        raise PubSubError(f"the relay did not finish within {PATIENCE:g} s") from None
    if relay.returncode:
        raise PubSubError(f"the relay ended with status {relay.returncode}: {complaints.decode().strip()}")
    return json.loads(output)


def _compare_loss(links: list[dict[str, Any]], broker: str, caused: dict[str, Any]) -> None:
    click.echo(f"\n{'Datagrams lost':<18}{'measured from the capture':>28}{'caused by the relay':>26}")
    for title, end, direction in (
        ("to the broker", "dst", "to_target"),
        ("from the broker", "src", "to_clients"),
    ):
        ours = [link for link in links if link[end] == broker]
        measured = _share(sum(link["lost"] or 0 for link in ours), sum(link["sent"] for link in ours))
        real = _share(caused[direction]["dropped"], caused[direction]["received"])
        click.echo(f"{title:<18}{measured:>28}{real:>26}")


def _compare_repair(links: list[dict[str, Any]], latencies: dict[str, list[float]]) -> None:
    columns = [
        _figures([link for link in links if link["client"] in client_names(mode)], sorted(latencies[mode]))
        for mode in MODES
    ]
    click.echo(f"\n{'What repair buys':<40}" + "".join(f"{f'--repair {mode}':>16}" for mode in MODES))
    for title in columns[0]:
        click.echo(f"{title:<40}" + "".join(f"{column[title]:>16,.0f}" for column in columns))
    click.echo(f"A message crosses the link twice, to the broker and back, which takes {ROUND_TRIP_MS} ms.")


def _figures(links: list[dict[str, Any]], ordered_latencies: list[float]) -> dict[str, float]:
    count = len(ordered_latencies)
    sizes = [link["bytes"] for link in links if link["bytes"]]
    return {
        "median latency, ms": 1000 * ordered_latencies[count // 2],
        "p95 latency, ms": 1000 * ordered_latencies[int(0.95 * count)],
        "p99 latency, ms": 1000 * ordered_latencies[int(0.99 * count)],
        "lost datagrams that were repaired": sum(link["repaired"] or 0 for link in links),
        "captured bytes a message": sum(size or 0 for each in sizes for size in each.values()) / count,
        "  of them repair": sum(each["repair"] or 0 for each in sizes) / count,
        "  of them resends": sum(each["resends"] or 0 for each in sizes) / count,
    }


def _share(lost: int, sent: int) -> str:
    return f"{lost:,} of {sent:,} ({lost / max(sent, 1):.2%})"
