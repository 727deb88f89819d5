"""Join the TUN devices `near` and `far`, since not every kernel has netem: `delay_line LINK SEED`.

It loses nothing at random until its cue. SIGUSR1 asks for the time and size of every packet that has entered.
SIGUSR2 cuts the link, or repairs it.
"""

import fcntl
import json
import os
import select
import signal
import struct
import sys
from collections import deque
from contextlib import suppress
from random import Random
from time import monotonic

from pubsub_udp.sim.faults import UDP_AND_IP_HEADERS, Faults, FaultyLink
from tools.bench.job import Link, await_cue, say

TUNSETIFF = 0x400454CA
TUN_WITHOUT_PACKET_INFO = 0x0001 | 0x1000


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_PACKET_INFO))
    return device


class Direction:
    """Packets are lost after the bottleneck, so they use it up."""

    def __init__(self, link: Link, seed: str) -> None:
        self.is_losing = self.is_cut = False
        self.entered: list[tuple[float, int]] = []
        self.under_way: deque[tuple[float, bytes]] = deque()
        bottleneck = Faults(bandwidth=link.bandwidth, delay=link.round_trip / 2, queue_time=link.queue)
        self._bottleneck = FaultyLink(bottleneck, Random())
        self._losses = FaultyLink(Faults(loss=link.loss, burst=link.burst), Random(seed))

    def enter(self, packet: bytes, now: float) -> None:
        if packet[0] >> 4 != 4:  # The kernel's own IPv6 router solicitations are nobody's cost.
            return
        self.entered.append((now, len(packet)))
        size = len(packet) - UDP_AND_IP_HEADERS
        for arrival in self._bottleneck.arrivals(size, now):
            if not self.is_cut and (not self.is_losing or self._losses.arrivals(size, now)):
                self.under_way.append((arrival, packet))


def main(link: Link, seed: str) -> None:
    def cut_or_repair(*_: object) -> None:
        there.is_cut = back.is_cut = not there.is_cut

    near, far = open_tun("near"), open_tun("far")
    there, back = Direction(link, f"{seed} there"), Direction(link, f"{seed} back")
    signal.signal(signal.SIGUSR1, lambda *_: say("progress", entered=there.entered + back.entered))
    signal.signal(signal.SIGUSR2, cut_or_repair)
    with suppress(PermissionError):  # Otherwise a wait for a core would add to the link's delay.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    say("ready")
    while True:
        due = min((way.under_way[0][0] for way in (there, back) if way.under_way), default=monotonic() + 1)
        readable = select.select([near, far, sys.stdin], [], [], max(0.0, due - monotonic()))[0]
        if sys.stdin in readable:
            await_cue()
            there.is_losing = back.is_losing = True
        for source, sink, way in ((near, far, there), (far, near, back)):
            with suppress(BlockingIOError):
                while source in readable:
                    way.enter(os.read(source, 2048), monotonic())
            while way.under_way and way.under_way[0][0] <= monotonic():
                with suppress(OSError):  # The device is not up yet.
                    os.write(sink, way.under_way.popleft()[1])


if __name__ == "__main__":
    main(Link(*json.loads(sys.argv[1])), sys.argv[2])
