"""Take frames apart down to their innermost UDP header, and count those that have none.

Each round follows link and tunnel headers to an IP header, joins fragments, and reads UDP. Frames that hold
a tunnel go into the next round, so a capture without tunnels takes one.
"""

from collections import Counter
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture import protocols
from pubsub_udp.capture.columns import SLACK, Column, gather
from pubsub_udp.capture.encapsulation import HAS_DECODER, decapsulate
from pubsub_udp.capture.fragments import Carrier, Fragment, Reassembler, join
from pubsub_udp.capture.frames import Frames
from pubsub_udp.capture.ip import IpPackets, skip_extensions
from pubsub_udp.capture.protocols import IP_PROTOCOL, UDP
from pubsub_udp.capture.udp_tunnels import TUNNEL_PORTS, open_tunnels

UDP_HEADER: Final = np.dtype([(name, ">u2") for name in ("source", "destination", "length", "checksum")])

_MAX_DEPTH: Final = 8  # IP headers in one frame


class UdpHeaders(NamedTuple):
    """These are the datagrams that one round found, with a row for each."""

    packets: IpPackets
    packet: Column  # the row in `packets`
    frame: Column
    header: Column
    start: Column  # of the payload
    captured_end: Column


class _Layer(NamedTuple):
    """This says what lies next in the frames that a round looks at."""

    frame: Column
    protocol: Column
    start: Column
    end: Column


class _Joined(NamedTuple):
    start: int  # of the datagram in the buffer
    fragments: list[Fragment]  # The last one completed it.


class Dissection:
    """Every frame gives one row of `found` or one count in `skipped`.

    A fragment counts as incomplete until a later one completes its datagram. So that count may be negative
    here, and is right in the sum over a file.
    """

    def __init__(self, frames: Frames, reassembler: Reassembler) -> None:
        self._data_offset, self._reassembler = frames.data_offset, reassembler
        self._joined: dict[int, _Joined] = {}  # by the frame that completed it
        self.data = frames.data  # Datagrams that are joined from fragments are appended.
        self.found: list[UdpHeaders] = []
        self.fragments: list[Fragment] = []  # without their contents
        self.skipped: Counter[int] = Counter()  # by protocol

        link = frames.link_type.astype(np.int64) + protocols.LINK_TYPE
        layer = _Layer(np.arange(len(link)), link, frames.start, frames.end)
        for depth in range(_MAX_DEPTH):
            layer = self._read_round(layer, depth)
            if not len(layer.frame):
                return
        self.skipped[protocols.TOO_DEEP] += len(layer.frame)

    def file_offsets(self, frame: Column, start: Column) -> Column:
        """Return where bytes lie in the file. Joined bytes get the offset of the completing fragment."""
        offsets = start + self._data_offset
        if self._joined:
            rows = np.flatnonzero(np.isin(frame, list(self._joined)))
            offsets[rows] = [self._joined[each].fragments[-1].offset for each in frame[rows].tolist()]
        return offsets

    def _read_round(self, layer: _Layer, depth: int) -> _Layer:
        protocol, start = decapsulate(self.data, layer.protocol, layer.start, layer.end)
        packets = IpPackets(self.data, protocol, start, layer.end)
        layer = _Layer(layer.frame, packets.protocol, packets.payload_start, layer.end.copy())
        if packets.fragments:
            self._join_fragments(packets, layer, depth)
        tunnelled = self._read_udp(packets, layer)

        is_carried = HAS_DECODER[layer.protocol]
        packets.trim(layer.end, np.flatnonzero(is_carried))
        is_carried[tunnelled] = True
        numbers, counts = np.unique(layer.protocol[~is_carried & (layer.protocol != UDP)], return_counts=True)
        self.skipped.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
        rows = np.flatnonzero(is_carried)
        return _Layer(*(column[rows] for column in layer))

    def _join_fragments(self, packets: IpPackets, layer: _Layer, depth: int) -> None:
        """Point each frame that completes a datagram at that datagram's payload."""
        completed, size = [], len(self.data)
        for row, found in packets.fragments:
            frame, content = int(layer.frame[row]), self.data[found.offset :][: found.size].tobytes()
            fragment = self._located(found, frame, depth, content)
            self.fragments.append(fragment)
            if parts := self._reassembler.add(fragment._replace(content=content)):
                number, content = join(parts)
                self._joined[frame] = _Joined(size, parts)
                completed.append((row, number, size, size + len(content), content))
                size += len(content)
                self.skipped[protocols.INCOMPLETE_FRAGMENT] -= len(parts) - 1
                self.skipped[protocols.REASSEMBLED_FRAGMENT] += len(parts) - 1
        if completed:
            *columns, contents = zip(*completed, strict=True)
            rows, numbers, starts, ends = map(np.array, columns)
            self.data = np.concatenate(
                [self.data, np.frombuffer(b"".join([*contents, bytes(SLACK)]), np.uint8)]
            )
            numbers, starts = skip_extensions(self.data, numbers, starts, ends)
            layer.protocol[rows] = np.where(starts > ends, protocols.TRUNCATED, numbers + IP_PROTOCOL)
            layer.start[rows], layer.end[rows] = starts, ends

    def _located(self, found: Fragment, frame: int, depth: int, content: bytes) -> Fragment:
        """Turn a fragment's position in the buffer into its place in the file."""
        offset, carrier = found.offset + self._data_offset, None
        if outer := self._joined.get(frame):
            offset = outer.fragments[-1].offset
            parts = tuple(part._replace(content=b"") for part in outer.fragments)
            carrier = Carrier(parts, found.offset - outer.start)
        key = (*found.key, depth)
        opens_tunnel = not found.fragment_offset and (
            found.protocol + IP_PROTOCOL != UDP or int.from_bytes(content[2:4]) in TUNNEL_PORTS
        )
        return found._replace(offset=offset, key=key, carrier=carrier, may_open_tunnel=opens_tunnel)

    def _read_udp(self, packets: IpPackets, layer: _Layer) -> Column:
        """Keep the plain datagrams. Point the tunnels at what they carry, and return their rows."""
        is_udp = layer.protocol == UDP
        is_cut = is_udp & (layer.start + UDP_HEADER.itemsize > layer.end)
        layer.protocol[is_cut] = protocols.TRUNCATED
        rows = np.flatnonzero(is_udp & ~is_cut)
        header = gather(self.data, layer.start[rows], UDP_HEADER)
        if (is_short := header["length"] < UDP_HEADER.itemsize).any():
            layer.protocol[rows[is_short]] = protocols.MALFORMED
            rows, header = rows[~is_short], header[~is_short]
        start = layer.start[rows]
        start, end = start + UDP_HEADER.itemsize, start + header["length"]
        captured_end = np.minimum(end, layer.end[rows])

        opened, protocol, inner = open_tunnels(self.data, header["destination"], start, end, captured_end)
        tunnelled: Column = rows[opened]
        columns = [rows, layer.frame[rows], header, start, captured_end]
        if len(opened):
            layer.protocol[tunnelled], layer.start[tunnelled] = protocol, inner
            layer.end[tunnelled] = captured_end[opened]
            columns = [np.delete(column, opened) for column in columns]
        self.found.append(UdpHeaders(packets, *columns))
        return tunnelled
