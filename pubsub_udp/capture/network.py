"""Find the UDP datagrams in frames."""

import ipaddress
from collections import Counter
from typing import NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.dissection import UDP_HEADER, Dissection, UdpHeaders
from pubsub_udp.capture.fragments import Reassembler
from pubsub_udp.capture.frames import Frames
from pubsub_udp.capture.ip import fixed_header_sizes


class Endpoints(NamedTuple):
    """Each address is held as the two halves of an IPv6 address, with IPv4 mapped into it."""

    high: Column
    low: Column
    port: Column

    def text(self, row: int) -> str:
        address = ipaddress.IPv6Address(int(self.high[row]) << 64 | int(self.low[row]))
        return f"{address.ipv4_mapped or f'[{address}]'}:{self.port[row]}"


class Datagrams(NamedTuple):
    """This has a row per innermost UDP header.

    With segmentation offload, a payload may be several datagrams.
    """

    data: Column  # Frames.data, followed by the datagrams that were joined from fragments
    frame: Column  # the row in Frames; of a joined datagram, that of the fragment that completed it
    source: Endpoints
    destination: Endpoints
    start: Column  # of the payload in `data`
    end: Column  # of the payload as it was sent
    captured_end: Column
    offset: Column  # of the payload in the file; of a joined datagram, that of the same fragment's bytes
    ip_id: Column
    skipped: Counter[int]  # the other frames, by protocol

    def header_sizes(self) -> Column:
        """Return the size of the IP and UDP headers that each datagram in a payload has on the wire."""
        return fixed_header_sizes(self.source.high, self.source.low) + UDP_HEADER.itemsize


def find_datagrams(frames: Frames, reassembler: Reassembler) -> Datagrams:
    dissection = Dissection(frames, reassembler)
    columns, *deeper = map(_columns, dissection.found)
    if deeper:
        columns = [np.concatenate(parts) for parts in zip(columns, *deeper, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        columns = [column[order] for column in columns]
    frame, start, end, captured_end, ip_id = columns[:5]
    source, destination = Endpoints(*columns[5:8]), Endpoints(*columns[8:])
    offset = dissection.file_offsets(frame, start)
    return Datagrams(
        dissection.data,
        frame,
        source,
        destination,
        start,
        end,
        captured_end,
        offset,
        ip_id,
        dissection.skipped,
    )


def _columns(found: UdpHeaders) -> list[Column]:
    addresses = found.packets.addresses().take(found.packet, axis=1)
    return [
        found.frame,
        found.start,
        found.start + found.header["length"] - UDP_HEADER.itemsize,
        found.captured_end,
        found.packets.identifications()[found.packet],
        *addresses[:2],
        found.header["source"].astype(np.uint16),
        *addresses[2:],
        found.header["destination"].astype(np.uint16),
    ]
