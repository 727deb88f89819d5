"""Finds the UDP datagrams in frames."""

import ipaddress
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import SLACK, Column, gather
from pubsub_udp.capture.fragments import Reassembler, join
from pubsub_udp.capture.frames import Frames
from pubsub_udp.capture.ip import UDP, IpPackets, fixed_header_sizes, skip_extensions

_UDP: Final = np.dtype([("source", ">u2"), ("destination", ">u2"), ("length", ">u2"), ("checksum", ">u2")])


class Endpoints(NamedTuple):
    """Addresses as the two halves of an IPv6 address, with IPv4 mapped into it."""

    high: Column
    low: Column
    port: Column

    def text(self, row: int) -> str:
        address = ipaddress.IPv6Address(int(self.high[row]) << 64 | int(self.low[row]))
        return f"{address.ipv4_mapped or f'[{address}]'}:{self.port[row]}"


class Datagrams(NamedTuple):
    """A row per UDP header. With segmentation offload, one payload may be several datagrams end to end."""

    data: Column  # Frames.data, followed by the datagrams that were joined from fragments
    frame: Column  # the row in Frames; of a joined datagram, that of the fragment that completed it
    source: Endpoints
    destination: Endpoints
    start: Column  # of the payload in `data`
    end: Column  # of the payload as it was sent
    captured_end: Column
    offset: Column  # of the payload in the file; of a joined datagram, that of the same fragment's bytes
    ip_id: Column

    def header_sizes(self) -> Column:
        """Return the size of the IP and UDP headers that each datagram in a payload has on the wire."""
        return fixed_header_sizes(self.source.high, self.source.low) + _UDP.itemsize


def find_datagrams(frames: Frames, reassembler: Reassembler) -> Datagrams:
    packets = IpPackets(frames)
    data, udp_start, captured_end = frames.data, packets.udp_start, frames.end
    offset = udp_start + (frames.data_offset + _UDP.itemsize)
    if joined := _join_fragments(frames, packets, reassembler):
        rows, offsets, protocols, contents = map(list, zip(*joined, strict=True))
        sizes = np.array([len(content) for content in contents])
        ends = len(data) + np.cumsum(sizes)
        data = np.concatenate([data, np.frombuffer(b"".join([*contents, bytes(SLACK)]), np.uint8)])
        protocol, start = skip_extensions(data, np.array(protocols), ends - sizes, ends)
        captured_end = captured_end.copy()
        udp_start[rows], captured_end[rows], offset[rows] = start * (protocol == UDP), ends, offsets

    frame = np.flatnonzero((udp_start > 0) & (udp_start + _UDP.itemsize <= captured_end))
    udp = gather(data, udp_start[frame], _UDP)
    sound = udp["length"] >= _UDP.itemsize
    if not sound.all():
        frame, udp = frame[sound], udp[sound]
    header = udp_start[frame]
    end = header + udp["length"]
    source_high, source_low, destination_high, destination_low = packets.addresses().take(frame, axis=1)
    return Datagrams(
        data,
        frame,
        Endpoints(source_high, source_low, udp["source"].astype(np.uint16)),
        Endpoints(destination_high, destination_low, udp["destination"].astype(np.uint16)),
        header + _UDP.itemsize,
        end,
        np.minimum(end, captured_end[frame]),
        offset[frame],
        packets.identifications()[frame],
    )


def _join_fragments(
    frames: Frames, packets: IpPackets, reassembler: Reassembler
) -> list[tuple[int, int, int, bytes]]:
    """For each fragment that completes a datagram: its row and offset, and the protocol and bytes."""
    joined = []
    for row, fragment in packets.fragments:
        start = fragment.offset - frames.data_offset
        content = frames.data[start : start + fragment.size].tobytes()
        if complete := reassembler.add(fragment._replace(content=content)):
            joined.append((row, fragment.offset, *join(complete)))
    return joined
