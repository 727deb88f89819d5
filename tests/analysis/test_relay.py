"""Real processes on loopback. The relay counts what it does, and every capture has to agree."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

from tests.analysis.without_spark import figures, report_of

MESSAGES = 1500
PATIENCE = 60
DELAY_MS = 2
TOLERANCE = 4  # datagrams


class Run(NamedTuple):
    captures: dict[str, list[str]]
    listeners: set[str]
    caused: dict[str, dict[str, int]]


@contextmanager
def started(*command, stdout=subprocess.PIPE):
    options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def said(process, words):
    """What follows the words on the process's standard error, or None if it ends without them."""
    return next((line.partition(words)[2].strip() for line in process.stderr if words in line), None)


def exchange(folder, loss):
    # Some messages are large, so that segmentation offload joins their datagrams into one frame.
    lines = "".join(f"{n:0{20_000 if n % 100 == 0 else 60}}\n" for n in range(MESSAGES))
    (folder / "sent").write_text(lines)
    places = {"broker": ["broker"], "clients": ["pub", "sub"], "relay": ["relay"]}
    with ExitStack() as stack:

        def node(verb, *arguments, **options):
            command = (sys.executable, "-m", "pubsub_udp", verb, *arguments, "--pcap", folder / verb)
            return stack.enter_context(started(*command, **options))

        broker = said(node("broker", "--listen", "127.0.0.1:0"), "listening on ")
        faults = (f"--loss={loss}", "--duplicate=5", "--reorder=5", f"--delay={DELAY_MS}", "--seed=1")
        relay = node("relay", "127.0.0.1:0", broker, *faults, "--json")
        via = said(relay, "listening on ")
        if shutil.which("tcpdump"):
            ports = " or ".join(f"udp port {address.rpartition(':')[2]}" for address in (broker, via))
            with (folder / "tcpdump").open("wb") as output:
                command = ("tcpdump", "-i", "lo", "-B", "32768", "-U", "-w", "-", ports)
                tcpdump = stack.enter_context(started(*command, stdout=output))
            if said(tcpdump, "listening on "):
                places["tcpdump"] = ["tcpdump"]

        with (folder / "received").open("w") as output:
            subscriber = node("sub", "stock", "-b", via, f"-C{MESSAGES}", stdout=output)
        said(subscriber, "subscribed to ")
        publisher = node("pub", "stock", "-b", via, "-l", "-f", folder / "sent", "--rate=1000")
        for client in (publisher, subscriber):
            assert client.wait(PATIENCE) == 0, client.stderr.read()
        relay.terminate()
        caused = json.loads(relay.communicate(timeout=PATIENCE)[0])
        if "tcpdump" in places:
            await_tcpdump(folder / "tcpdump", via)
    assert (folder / "received").read_text() == lines
    captures = {place: [str(folder / name) for name in names] for place, names in places.items()}
    return Run(
        captures | {"all": [path for paths in captures.values() for path in paths]}, {broker, via}, caused
    )


def await_tcpdump(path, address):
    """The kernel hands frames over in blocks, up to a second late. A marker shows when all have come."""
    host, _, port = address.rpartition(":")
    marker = b"the end of the test's traffic"
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(marker, (host, int(port)))
    deadline = time.monotonic() + PATIENCE
    while marker not in path.read_bytes():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module", params=[5, 20], ids="{}% loss".format)
def run(request, tmp_path_factory):
    return exchange(tmp_path_factory.mktemp("relay"), request.param)


@pytest.fixture(params=["broker", "clients", "relay", "tcpdump", "all"])
def report(request, run):
    if request.param not in run.captures:
        pytest.skip("tcpdump is missing, or may not capture")
    return report_of(*run.captures[request.param])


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
