"""Joins the TUN devices `near` and `far`, since not every kernel has netem: `delay_line RATE DELAY QUEUE`."""

import fcntl
import os
import select
import struct
import sys
from collections import deque
from contextlib import suppress
from random import Random
from time import monotonic

from pubsub_udp.sim.faults import UDP_AND_IP_HEADERS, Faults, FaultyLink

TUNSETIFF = 0x400454CA
TUN_WITHOUT_PACKET_INFO = 0x0001 | 0x1000


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_PACKET_INFO))
    return device


def main(bandwidth: float, delay: float, queue_time: float) -> None:
    near, far = open_tun("near"), open_tun("far")
    faults = Faults(bandwidth=bandwidth, delay=delay, queue_time=queue_time)
    ways = [(*ends, FaultyLink(faults, Random()), deque()) for ends in ((near, far), (far, near))]
    with suppress(PermissionError):  # or a wait for a core would add to the link's delay
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("ready", flush=True)
    while True:
        due = min((under_way[0][0] for *_, under_way in ways if under_way), default=monotonic() + 1)
        readable = select.select([near, far], [], [], max(0.0, due - monotonic()))[0]
        for source, sink, link, under_way in ways:
            with suppress(BlockingIOError):
                while source in readable:
                    packet = os.read(source, 2048)
                    arrivals = link.arrivals(len(packet) - UDP_AND_IP_HEADERS, monotonic())
                    under_way += ((arrival, packet) for arrival in arrivals)
            while under_way and under_way[0][0] <= monotonic():
                with suppress(OSError):  # the device is not up yet
                    os.write(sink, under_way.popleft()[1])


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
