"""Bad links, between network namespaces that this makes. They treat TCP and UDP alike, and need root."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from tools.bench.processes import Child, Host, find_program

OFFLOADS = ("tso", "gso", "gro", "tx-udp-segmentation", "tx-gso-list")
LOSS_RULE = """table inet loss {{ chain input {{ type filter hook input priority 0;
    iifname "{device}" meta l4proto {{ tcp, udp }} numgen random mod 1000 < {thousandths} drop
}}; }}"""

_numbers = count()


def run(host: Host, program: str, *arguments: str, text: str = "") -> None:
    command = host.wrap([find_program(program), *arguments])
    subprocess.run(command, input=text, text=True, stdout=subprocess.DEVNULL, check=True)


@contextmanager
def namespace(address: str) -> Iterator[Host]:
    host = Host(address, f"pubsub-bench-{os.getpid()}-{next(_numbers)}")
    run(Host(), "ip", "netns", "add", str(host.namespace))
    try:
        run(host, "ip", "link", "set", "lo", "up")
        yield host
    finally:
        run(Host(), "ip", "netns", "delete", str(host.namespace))


def drop_on_arrival(host: Host, device: str, loss: float) -> None:
    if loss:
        run(host, "nft", "-f", "-", text=LOSS_RULE.format(device=device, thousandths=round(1000 * loss)))


@contextmanager
def lossy_loopback(loss: float, tcp: str) -> Iterator[Host]:
    """Without offloads, so that the rule meets the packets that an Ethernet would carry.

    `tcp` names TCP's congestion control, which matters much under loss and differs between systems.
    """
    with namespace("127.0.0.1") as host:
        run(host, "ip", "link", "set", "lo", "mtu", "1500")
        run(host, "ethtool", "-K", "lo", *(word for offload in OFFLOADS for word in (offload, "off")))
        run(host, "ip", "route", "change", "local", host.address, "dev", "lo", "congctl", tcp)
        drop_on_arrival(host, "lo", loss)
        yield host


@contextmanager
def bottleneck(
    bandwidth: float, round_trip: float, queue: float, loss: float, tcp: str | None = None
) -> Iterator[tuple[Host, Host]]:
    """Two hosts. Packets are lost after the bottleneck, so they use it up. `queue` is in seconds.

    `tcp` names a congestion control, which overrules any that a socket asks for.
    """
    with namespace("10.78.0.1") as near, namespace("10.78.0.2") as far:
        settings = map(str, (bandwidth, round_trip / 2, queue))
        with Child(near, [sys.executable, "-m", "tools.bench.delay_line", *settings]) as line:
            line.await_line("ready")
            run(near, "ip", "link", "set", "far", "netns", str(far.namespace))
            for host, device in ((near, "near"), (far, "far")):
                run(host, "ip", "address", "add", f"{host.address}/24", "dev", device)
                run(host, "ip", "link", "set", device, "up", "txqueuelen", "10000")
                if tcp:
                    run(host, "ip", "route", "change", "10.78.0.0/24", "dev", device, "congctl", tcp)
                drop_on_arrival(host, device, loss)
            yield near, far
