"""IPv4 and IPv6 headers say where a packet's payload lies, or what part of a datagram it is."""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture import protocols
from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.capture.encapsulation import HAS_DECODER
from pubsub_udp.capture.fragments import Fragment
from pubsub_udp.capture.protocols import IP_PROTOCOL, IPV4, IPV6, MALFORMED, TRUNCATED, UDP

NO_IP_ID: Final = -1

_IPV4: Final = np.dtype(
    {
        "names": ["version_and_size", "length", "identification", "fragment", "protocol", "addresses"],
        "formats": ["u1", ">u2", ">u2", ">u2", "u1", (">u4", 2)],
        "offsets": [0, 2, 4, 6, 9, 12],
    }
)
_IPV4_MORE: Final = 0x2000
_IPV4_OFFSET: Final = 0x1FFF  # in units of 8 bytes
_IPV4_MAPPED: Final = 0xFFFF << 32

_IPV6: Final = np.dtype(
    {
        "names": ["version_and_class", "length", "next_header", "addresses"],
        "formats": ["u1", ">u2", "u1", (">u8", 4)],
        "offsets": [0, 4, 6, 8],
    }
)
_IPV6_EXTENSION: Final = np.dtype(
    [("next_header", "u1"), ("size", "u1"), ("fragment", ">u2"), ("identification", ">u4")]
)
_IPV6_MORE: Final = 0x0001
_IPV6_OFFSET: Final = 0xFFF8
_FRAGMENT_HEADER: Final = 44
_AUTHENTICATION_HEADER: Final = 51
_HOP_BY_HOP, _ROUTING, _DESTINATION_OPTIONS = 0, 43, 60
_IS_EXTENSION: Final = np.isin(
    np.arange(256), [_HOP_BY_HOP, _ROUTING, _FRAGMENT_HEADER, _AUTHENTICATION_HEADER, _DESTINATION_OPTIONS]
)
_MAX_EXTENSIONS: Final = 16
# Only fragments of these IP protocols are joined. The others are counted under their protocol's name.
_MAY_HOLD_UDP: Final = HAS_DECODER[IP_PROTOCOL:][:256] | (np.arange(256) + IP_PROTOCOL == UDP)


class _Parts(NamedTuple):
    """These are fragments, as columns."""

    row: Column
    identification: Column
    protocol: Column
    fragment_offset: Column
    more: Column
    start: Column
    end: Column


class IpPackets:
    """This reads the IP headers at given positions. Its columns have a row per position, even without IP."""

    def __init__(self, data: Column, protocol: Column, start: Column, end: Column) -> None:
        self._data, self._version, self._start, self._end = data, protocol, start, end
        self.protocol = protocol.copy()  # of the payload, or why it cannot be read
        self.payload_start = start.copy()
        self.fragments: list[tuple[int, Fragment]] = []  # each with its row; offsets count in `data`

        self._ipv4_rows, self._ipv6_rows = np.flatnonzero(protocol == IPV4), np.flatnonzero(protocol == IPV6)
        self._ipv4 = gather(data, start[self._ipv4_rows], _IPV4)
        self._ipv6 = gather(data, start[self._ipv6_rows], _IPV6)
        self._read_ipv4(start[self._ipv4_rows])
        self._read_ipv6(start[self._ipv6_rows])
        self.protocol[self.payload_start > end] = TRUNCATED
        self.fragments.sort(key=lambda found: found[0])

    def trim(self, end: Column, rows: Column) -> None:
        """Move `end` back to where these packets end, so that no trailer is taken for a tunnel's payload."""
        rows = rows[end[rows] == self._end[rows]]  # A datagram that was joined from fragments has no trailer.
        stated = self._start[rows] + packet_sizes(self._data, self._version[rows], self._start[rows])
        end[rows] = np.where(stated > self.payload_start[rows], np.minimum(stated, end[rows]), end[rows])

    def addresses(self) -> Column:
        """Return the halves of the source and of the destination, with IPv4 mapped into IPv6."""
        halves = np.zeros((4, len(self.protocol)), np.uint64)
        halves[1][self._ipv4_rows] = self._ipv4["addresses"][:, 0].astype(np.uint64) | _IPV4_MAPPED
        halves[3][self._ipv4_rows] = self._ipv4["addresses"][:, 1].astype(np.uint64) | _IPV4_MAPPED
        halves[:, self._ipv6_rows] = self._ipv6["addresses"].T
        return halves

    def identifications(self) -> Column:
        """Return each packet's identification, or NO_IP_ID for IPv6."""
        found = np.full(len(self.protocol), NO_IP_ID, np.int32)
        found[self._ipv4_rows] = self._ipv4["identification"]
        return found

    def _read_ipv4(self, start: Column) -> None:
        rows, heads = self._ipv4_rows, self._ipv4
        header_size = (heads["version_and_size"] & 0x0F) * 4
        is_sound = (heads["version_and_size"] >> 4 == 4) & (header_size >= _IPV4.itemsize)
        self._set_payloads(rows, is_sound, heads["protocol"], start + header_size)

        chosen = np.flatnonzero(heads["fragment"] & (_IPV4_MORE | _IPV4_OFFSET))
        chosen = chosen[is_sound[chosen] & _MAY_HOLD_UDP[heads["protocol"][chosen]]]
        heads, start = heads[chosen], start[chosen]
        fragment_offset, more = (heads["fragment"] & _IPV4_OFFSET) * 8, heads["fragment"] & _IPV4_MORE != 0
        span = start + header_size[chosen], start + heads["length"]
        parts = _Parts(rows[chosen], heads["identification"], heads["protocol"], fragment_offset, more, *span)
        self._add_fragments(parts, np.column_stack([heads["addresses"], heads["protocol"]]))

    def _read_ipv6(self, start: Column) -> None:
        rows, heads, data = self._ipv6_rows, self._ipv6, self._data
        payload = start + _IPV6.itemsize
        protocol, position = skip_extensions(data, heads["next_header"], payload, self._end[rows])
        is_sound = heads["version_and_class"] >> 4 == 6
        # An extension header that is left over counts as header, so that a cut in it shows.
        header_end = position + _IS_EXTENSION[protocol] * _IPV6_EXTENSION.itemsize
        self._set_payloads(rows, is_sound, protocol, header_end)

        chosen = np.flatnonzero(is_sound & (protocol == _FRAGMENT_HEADER) & (header_end <= self._end[rows]))
        rows, heads = rows[chosen], heads[chosen]
        part = gather(data, position[chosen], _IPV6_EXTENSION)
        fragment_offset, more = part["fragment"] & _IPV6_OFFSET, part["fragment"] & _IPV6_MORE != 0
        start, end = position[chosen] + _IPV6_EXTENSION.itemsize, payload[chosen] + heads["length"]
        protocol, position = skip_extensions(data, part["next_header"], start, self._end[rows])
        self._set_payloads(rows, is_sound[chosen], protocol, position)
        # Only the first fragment holds the further extension headers.
        self._set_payloads(
            rows[fragment_offset > 0],
            True,
            part["next_header"][fragment_offset > 0],
            start[fragment_offset > 0],
        )
        parts = _Parts(rows, part["identification"], part["next_header"], fragment_offset, more, start, end)
        wanted = (_MAY_HOLD_UDP | _IS_EXTENSION)[part["next_header"]]
        self._add_fragments(_Parts(*(column[wanted] for column in parts)), heads["addresses"][wanted])

    def _set_payloads(self, rows: Column, is_sound: Column | bool, number: Column, start: Column) -> None:
        self.protocol[rows] = np.where(is_sound, number.astype(np.int64) + IP_PROTOCOL, MALFORMED)
        self.payload_start[rows] = start

    def _add_fragments(self, parts: _Parts, flows: Column) -> None:
        """Record the fragments.

        One that a snap length has cut cannot be joined, so the datagram's first part stands for it.
        """
        is_cut = parts.end > self._end[parts.row]
        whole = ~is_cut & (parts.start < parts.end)
        self.protocol[parts.row[is_cut & (parts.fragment_offset > 0)]] = protocols.TRUNCATED_FRAGMENT
        self.protocol[parts.row[~is_cut]] = np.where(whole[~is_cut], protocols.INCOMPLETE_FRAGMENT, MALFORMED)
        self.payload_start[parts.row[whole]] = parts.start[whole]
        columns = [column[whole].tolist() for column in (flows, *parts)]
        for flow, row, identification, protocol, fragment_offset, more, start, end in zip(
            *columns, strict=True
        ):
            fragment = Fragment(
                start, (identification, *flow), protocol, fragment_offset, end - start, not more
            )
            self.fragments.append((row, fragment))


def packet_sizes(data: Column, protocol: Column, start: Column) -> Column:
    """Return the size that each IP header states for its packet, or 0 where no such header lies."""
    version = data[start] >> 4
    return np.select(
        [(protocol == IPV4) & (version == 4), (protocol == IPV6) & (version == 6)],
        [integers(data, start + 2, ">u2"), integers(data, start + 4, ">u2") + _IPV6.itemsize],
    )


def fixed_header_sizes(high: Column, low: Column) -> Column:
    """Return the size of the IP header, without options, that goes with each address."""
    is_ipv4 = (high == 0) & (low >> np.uint64(32) == _IPV4_MAPPED >> 32)
    return np.where(is_ipv4, np.uint8(_IPV4.itemsize), np.uint8(_IPV6.itemsize))


def skip_extensions(data: Column, protocol: Column, start: Column, end: Column) -> tuple[Column, Column]:
    """Return the protocol and position of what follows the IPv6 extension headers.

    Stop at a true fragment.
    """
    protocol, position = protocol.copy(), start.copy()
    rows = np.arange(len(start))
    for _ in range(_MAX_EXTENSIONS):
        rows = rows[_IS_EXTENSION[protocol[rows]]]
        rows = rows[position[rows] + _IPV6_EXTENSION.itemsize <= end[rows]]
        if not len(rows):
            break
        is_part = integers(data, position[rows] + 2, ">u2") & (_IPV6_OFFSET | _IPV6_MORE) != 0
        rows = rows[~(is_part & (protocol[rows] == _FRAGMENT_HEADER))]
        extension = gather(data, position[rows], _IPV6_EXTENSION)
        unit = np.select(
            [protocol[rows] == _FRAGMENT_HEADER, protocol[rows] == _AUTHENTICATION_HEADER], [0, 4], 8
        )
        position[rows] += _IPV6_EXTENSION.itemsize + extension["size"] * unit
        protocol[rows] = extension["next_header"]
    return protocol, position
