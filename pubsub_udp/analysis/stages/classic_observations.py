"""Drops the extra copies of a classic packet that a host captured on several interfaces."""

from collections.abc import Iterable, Iterator
from typing import Final

from pubsub_udp.analysis.stages.classic_tables import ClassicPacket

_ACROSS_A_HOST_NS: Final = 1_000_000


def first_observations(packets: Iterable[ClassicPacket]) -> Iterator[ClassicPacket]:
    """Yield each packet once. The packets must be of one flow in one file, in order of time."""
    latest: dict[str, ClassicPacket] = {}
    for packet in packets:
        earlier = latest.get(packet.src)
        if earlier is None or not _is_same(earlier, packet):
            latest[packet.src] = packet
            yield packet


def _is_same(earlier: ClassicPacket, later: ClassicPacket) -> bool:
    # An identification of 0 proves nothing: some senders, and --pcap, give it to every packet.
    return (
        later.time_ns - earlier.time_ns < _ACROSS_A_HOST_NS
        and later.ip_id != 0
        and (later.ip_id, later.kind, later.sequence, later.topic, later.text)
        == (earlier.ip_id, earlier.kind, earlier.sequence, earlier.topic, earlier.text)
    )
