"""Turns the packets that open, move and end connections, and those that tell of gaps, into events."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import hexadecimal
from pubsub_udp.analysis.results import ConnectionEvent
from pubsub_udp.analysis.stages import client_tables, link_tables
from pubsub_udp.analysis.stages.client_tables import ClientEvent, Connection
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
GAP_REASONS: Final[dict[int | None, str]] = {each: each.name.lower().replace("_", " ") for each in GapReason}
EVENT_KINDS: Final = (Kind.CTS, *_OTHERS)


def write_events(group: Group, output: Collector) -> None:
    """Write the events of one connection to the client that it belongs to."""
    if packets := group.rows(link_tables.EVENT_PACKETS):
        (connection,) = group.key
        client = None if group.rows(link_tables.PEERING) else greeting_of(group).name
        events = _events(packets, hexadecimal(connection), client)
        # Without an identity, the connection lies outside the window.
        for identity in group.rows(client_tables.IDENTITY):
            rows = (ClientEvent(event, identity.instance) for event in events)
            output.write(client_tables.CLIENT_EVENTS, (identity.client,), *rows)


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
            reason = GAP_REASONS.get(packet.reason) if packet.kind == Kind.GAP else None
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


def with_reconnections(
    events: Iterable[ClientEvent], connections: Sequence[Connection]
) -> list[ConnectionEvent]:
    """Return one client's events in order. A connection that follows another of its run is a reconnection.

    `connections` are those within the window, in order. In a ring, a client has several at once.
    """
    by_id = {hexadecimal(each.id): each for each in connections}
    # By instance id, this holds the latest connection to each broker.
    runs: dict[int, dict[int, Connection]] = {}
    before = {}
    for each in connections:
        latest = runs.setdefault(each.identity.instance, {})
        ended = (other for other in latest.values() if other.last_ns < each.first_ns)
        before[each.id] = latest.get(each.identity.listener) or next(ended, None)
        latest[each.identity.listener] = each
    found, connected_earlier = [], set()
    for event, instance in sorted(events, key=lambda each: (each.event.time_ns, each.event.frame)):
        connection = by_id.get(event.connection)
        if event.kind == _CONNECTED and connection is None:
            connected_earlier.add(instance)
        elif (
            event.kind == _CONNECTED
            and connection
            and (before[connection.id] or instance in connected_earlier)
        ):
            earlier = before[connection.id]
            is_restart = earlier is not None and has_restarted(earlier, connection)
            event = event._replace(kind="reconnected", reason="broker restarted" if is_restart else None)
        found.append(event)
    return found


def has_restarted(earlier: Connection, later: Connection) -> bool:
    """Return whether two connections met different runs of one broker. Sealing hides that."""
    is_known = (
        earlier.incarnation and later.incarnation and earlier.identity.listener == later.identity.listener
    )
    return bool(is_known) and earlier.incarnation != later.incarnation
