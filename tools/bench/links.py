"""These functions make bad links between new network namespaces.

They treat TCP and UDP alike, and need root.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from tools.bench.job import Link
from tools.bench.processes import Child, Host, find_program

OFFLOADS = ("tso", "gso", "gro", "tx-udp-segmentation", "tx-gso-list")
LOSS_RULE = """table inet loss {{ chain input {{ type filter hook input priority 0;
    meta l4proto {{ tcp, udp }} numgen random mod 1000 < {thousandths} drop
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


@contextmanager
def lossy_loopback(loss: float, tcp: str) -> Iterator[Host]:
    """Make a lossy loopback.

    It has no offloads, so that the rule meets the packets that an Ethernet would carry.

    `tcp` names TCP's congestion control, which matters much under loss and differs between systems.
    """
    with namespace("127.0.0.1") as host:
        run(host, "ip", "link", "set", "lo", "mtu", "1500")
        run(host, "ethtool", "-K", "lo", *(word for offload in OFFLOADS for word in (offload, "off")))
        run(host, "ip", "route", "change", "local", host.address, "dev", "lo", "congctl", tcp)
        if loss:
            run(host, "nft", "-f", "-", text=LOSS_RULE.format(thousandths=round(1000 * loss)))
        yield host


@contextmanager
def bottleneck(link: Link, tcp: str | None = None, seed: int = 0) -> Iterator[tuple[Host, Host, Child]]:
    """Make two hosts and the delay line between them, whose loss begins when it is cued.

    `tcp` names a congestion control, which overrules any that a socket asks for.
    """
    with namespace("10.78.0.1") as near, namespace("10.78.0.2") as far:
        settings = json.dumps(link), str(seed)
        with Child(near, [sys.executable, "-m", "tools.bench.delay_line", *settings]) as line:
            line.next_report()
            run(near, "ip", "link", "set", "far", "netns", str(far.namespace))
            for host, device in ((near, "near"), (far, "far")):
                run(host, "ip", "address", "add", f"{host.address}/24", "dev", device)
                run(host, "ip", "link", "set", device, "up", "txqueuelen", "10000")
                if tcp:
                    run(host, "ip", "route", "change", "10.78.0.0/24", "dev", device, "congctl", tcp)
            yield near, far, line
