"""Turns the packets that open, move and end connections, and those that tell of gaps, into events."""

from collections.abc import Iterable, Iterator
from typing import Final

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import hexadecimal
from pubsub_udp.analysis.results import ConnectionEvent
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.ends import greeting_of
from pubsub_udp.analysis.stages.link_tables import EventPacket
from pubsub_udp.wire.control import GapReason
from pubsub_udp.wire.handshake import Verdict
from pubsub_udp.wire.header import Kind

_CONNECTED: Final = "connected"
_ANSWERS: Final[dict[int | None, str]] = {Verdict.ACCEPT: _CONNECTED, Verdict.REFUSE: "refused"}
_OTHERS: Final[dict[int, str]] = {
    Kind.CLOSE: "closed",
    Kind.RESET: "reset",
    Kind.CHALLENGE: "address changed",
    Kind.GAP: "gap",
}
_REASONS: Final[dict[int | None, str]] = {each: each.name.lower().replace("_", " ") for each in GapReason}
EVENT_KINDS: Final = (Kind.CTS, *_OTHERS)


def write_events(group: Group, output: Collector) -> None:
    """Write the events of one connection to the run of the client that it belongs to."""
    if packets := group.rows(link_tables.EVENT_PACKETS):
        (connection,) = group.key
        name, instance = greeting_of(group)
        client = None if group.rows(link_tables.PEERING) else name
        output.write(
            link_tables.CLIENT_EVENTS, (instance,), *_events(packets, hexadecimal(connection), client)
        )


def _events(packets: Iterable[EventPacket], connection: str, client: str | None) -> Iterator[ConnectionEvent]:
    """Yield each event of one connection once, from the first packet that shows it."""
    told = set()
    for packet in sorted(packets, key=lambda each: each[:3]):
        kind = _ANSWERS.get(packet.verdict) if packet.kind == Kind.CTS else _OTHERS[packet.kind]
        # A GAP has a sequence on its channel, and a CHALLENGE's number is the token for one new address.
        identity = {Kind.GAP: (packet.topic, packet.sequence), Kind.CHALLENGE: packet.number}.get(
            Kind(packet.kind)
        )
        if kind and (kind, identity) not in told:
            told.add((kind, identity))
            reason = _REASONS.get(packet.reason) if packet.kind == Kind.GAP else None
            yield ConnectionEvent(
                packet.time_ns,
                client,
                kind,
                connection,
                packet.src,
                packet.dst,
                reason,
                packet.missed or None,
                packet.file,
                packet.frame,
            )


def find_reconnections(group: Group, output: Collector) -> None:
    """The group is one run of a client, so each of its connections after the first is a reconnection."""
    was_connected = False
    for event in sorted(group.rows(link_tables.CLIENT_EVENTS), key=lambda each: (each.time_ns, each.frame)):
        is_again = was_connected and event.kind == _CONNECTED
        if group.timeline.holds_one(event.time_ns):
            output.write(results.EVENTS, (), event._replace(kind="reconnected") if is_again else event)
        was_connected |= event.kind == _CONNECTED
