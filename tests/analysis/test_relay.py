"""Real processes on loopback. The relay counts what it does, and every capture has to agree."""

import json
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import pytest

from tests.analysis.without_spark import figures, report_of
from tests.processes import Commands, wait_for

pytestmark = pytest.mark.xdist_group("relay")  # its runs are shared

MESSAGES = 1500
DELAY_MS = 2
TOLERANCE = 4  # datagrams
STAY_CONNECTED = "--keepalive=10"  # or a few lost probes in a row would now and then add a connection

report_once = cache(report_of)


class Run(NamedTuple):
    captures: dict[str, list[str]]
    listeners: set[str]
    caused: dict[str, dict[str, int]]


def exchange(folder, loss):
    # Some messages are large, so that segmentation offload joins their datagrams into one frame.
    lines = "".join(f"{n:0{20_000 if n % 100 == 0 else 60}}\n" for n in range(MESSAGES))
    (folder / "sent").write_text(lines)
    places = {"broker": ["broker"], "clients": ["pub", "sub"], "relay": ["relay"]}
    with ExitStack() as stack:
        cli = Commands(stack, folder)
        broker = cli.broker(f"--pcap={folder}/broker")
        faults = (f"--loss={loss}", "--duplicate=5", "--reorder=5", f"--delay={DELAY_MS}", "--seed=1")
        relay = cli.relay(broker.address, *faults, "--json", f"--pcap={folder}/relay")
        listeners = {broker.address, relay.address}
        if start_tcpdump(stack, folder / "tcpdump", listeners):
            places["tcpdump"] = ["tcpdump"]

        subscriber = cli.sub("stock", f"-C{MESSAGES}", STAY_CONNECTED, f"--pcap={folder}/sub")
        publisher = cli.start(
            "pub", "stock", "-l", "-f", folder / "sent", "--rate=1000", STAY_CONNECTED, f"--pcap={folder}/pub"
        )
        for client in (publisher, subscriber):
            assert client.wait() == 0, client.log
        for server in (relay, broker):
            server.signal(signal.SIGTERM).wait()
        if "tcpdump" in places:
            await_tcpdump(folder / "tcpdump", relay.address)
    assert subscriber.output.decode() == lines
    captures = {place: [str(folder / name) for name in names] for place, names in places.items()}
    captures["all"] = [path for paths in captures.values() for path in paths]
    return Run(captures, listeners, json.loads(relay.output))


def start_tcpdump(stack, path, addresses):
    """Returns whether it is installed, and may capture."""
    if not shutil.which("tcpdump"):
        return False
    ports = " or ".join(f"udp port {address.rpartition(':')[2]}" for address in addresses)
    command = ("tcpdump", "-i", "lo", "-B", "32768", "-U", "-w", "-", ports)
    with path.open("wb") as output:
        process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE))
    stack.callback(process.terminate)
    return any(b"listening on " in line for line in process.stderr)


def await_tcpdump(path, address):
    """The kernel hands frames over in blocks, up to a second late. A marker shows when all have come."""
    host, _, port = address.rpartition(":")
    marker = b"the end of the test's traffic"
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(marker, (host, int(port)))
    wait_for(lambda: marker in path.read_bytes(), "tcpdump")


@pytest.fixture(scope="module", params=[5, 20], ids="{}% loss".format)
def run(request, tmp_path_factory):
    return exchange(tmp_path_factory.mktemp("relay"), request.param)


@pytest.fixture(params=["broker", "clients", "relay", "tcpdump", "all"])
def report(request, run):
    if request.param not in run.captures:
        pytest.skip("tcpdump is missing, or may not capture")
    return report_once(*run.captures[request.param])


def total(report, run, direction, name):
    end = "dst" if direction == "to_target" else "src"
    return sum(link[name] for link in report["links"] if link[end] in run.listeners)


@pytest.mark.parametrize("direction", ["to_target", "to_clients"])
def test_measured_loss_is_what_the_relay_caused(run, report, direction):
    assert len(report["links"]) == 4
    dropped = run.caused[direction]["dropped"]
    lost, undecided = (total(report, run, direction, name) for name in ("lost", "undecided"))
    # How much is undecided is luck: it depends on which of the last few datagrams the relay dropped.
    assert lost - TOLERANCE <= dropped <= lost + undecided + TOLERANCE
    assert lost > 0.5 * dropped
    assert total(report, run, direction, "duplicated") <= run.caused[direction]["duplicated"]


def test_every_message_is_counted_once(report):
    (topic,) = report["topics"]
    assert figures(topic, "name", "published", "delivered", "undelivered") == ("stock", MESSAGES, MESSAGES, 0)
    assert topic["latency_ms"]["p50"] >= 2 * DELAY_MS
