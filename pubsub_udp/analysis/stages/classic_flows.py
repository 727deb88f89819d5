"""Follows one classic client's traffic with its broker.

No datagram is numbered, and an ACK echoes its packet."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Final

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.decoding.schema import CLASSIC_DIALECT
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import fingerprint
from pubsub_udp.analysis.stages import classic_tables, link_tables, message_tables
from pubsub_udp.analysis.stages.classic_observations import first_observations
from pubsub_udp.analysis.stages.classic_tables import ClassicMessage, ClassicPacket
from pubsub_udp.analysis.stages.link_tables import Event
from pubsub_udp.analysis.stages.links import first_examples, goodput_bps, link_row
from pubsub_udp.analysis.stages.loss import Counts
from pubsub_udp.analysis.stages.round_trips import RoundTrips, jitter_of, join_halves
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.classic import NO_SUCH_TOPIC
from pubsub_udp.wire.header import DEFAULT_PORT, Kind

_ONLY_CLIENTS_SEND: Final = (Kind.CREATION, Kind.SUBSCRIPTION, Kind.UNSUBSCRIPTION)


@dataclass
class _Exchange:
    """Holds a packet, with its repeats and their ACKs."""

    packet: ClassicPacket
    last_sent_ns: int
    repeats: list[ClassicPacket] = field(default_factory=list)
    acks: int = 0
    answered_ns: int = 0
    refused: bool = False

    @property
    def copies(self) -> int:
        return 1 + len(self.repeats)

    @property
    def good_bytes(self) -> int:
        return len(self.packet.text) if self.acks and self.packet.kind == Kind.PUBLICATION else 0


def follow_classic_flow(group: Group, output: Collector) -> None:
    packets = _each_once(group.rows(classic_tables.CLASSIC_PACKETS))
    exchanges, stray_acks = _pair_up(packets)
    addresses = (packets[0].src, packets[0].dst)
    on_default_port = any(address.endswith(f":{DEFAULT_PORT}") for address in addresses)
    if not any(exchange.acks for exchange in exchanges) and not (exchanges and on_default_port):
        return  # This is another protocol that happens to start alike.
    timeline = group.timeline
    broker = _broker(exchanges)
    client = addresses[addresses[0] == broker]
    _write_messages(exchanges, broker, client, timeline, output)

    packets, stray_acks = (
        [p for p in some if timeline.holds_one(p.time_ns)] for some in (packets, stray_acks)
    )
    exchanges = [exchange for exchange in exchanges if timeline.holds_one(exchange.packet.time_ns)]
    round_trips = _round_trips([_half_rtts(exchanges, src) for src in (client, broker)])
    for src, dst in (addresses, addresses[::-1]):
        counts = _count(packets, exchanges, stray_acks, src)
        if counts.sent:
            own = [exchange for exchange in exchanges if exchange.packet.src == src]
            figures = {"src": src, "dst": dst, "first_ns": packets[0].time_ns, "last_ns": packets[-1].time_ns}
            output.write(results.LINKS, (), _link(figures, counts, own, round_trips))
            if timeline.interval_ns:
                _write_traffic([p for p in packets if p.src == src], own, counts, timeline, output)


def _link(
    figures: dict[str, Any], counts: Counts, own: Sequence[_Exchange], round_trips: RoundTrips
) -> dict[str, Any]:
    # Each ACK proves that a copy arrived, so each after the first shows a needless one.
    needless = [
        packet for exchange in own if exchange.acks > 1 for packet in exchange.repeats[1 - exchange.acks :]
    ]
    events = {
        Event.RETRANSMITTED: [packet for exchange in own for packet in exchange.repeats],
        Event.RETRANSMITTED_NEEDLESSLY: needless,
    }
    examples = (
        (event, p.time_ns, p.file, p.frame, p.time_ns) for event, some in events.items() for p in some
    )
    figures |= asdict(counts) | {
        "dialect": CLASSIC_DIALECT,
        "retransmitted_needlessly": len(needless),
        "rtt_ms": round_trips.samples.summary_ms(),
        "jitter_ms": round_trips.jitter_ms,
        "goodput_bps": goodput_bps(sum(exchange.good_bytes for exchange in own), figures),
        "examples": first_examples(examples),
    }
    return link_row(figures)


def _write_traffic(
    packets: Sequence[ClassicPacket],
    own: Sequence[_Exchange],
    counts: Counts,
    timeline: Timeline,
    output: Collector,
) -> None:
    repeats = {packet for exchange in own for packet in exchange.repeats}
    output.add(
        message_tables.TRAFFIC,
        len(packets),
        start_ns=timeline.interval_starts(np.array([packet.time_ns for packet in packets], np.int64)),
        sent=1,
        judged=counts.lost is not None,
        lost=0,
        retransmitted=[packet in repeats for packet in packets],
        hiding=0,
    )
    start_ns = timeline.interval_starts(np.array([exchange.packet.time_ns for exchange in own], np.int64))
    output.add(
        message_tables.GOODPUT, len(own), start_ns=start_ns, size=[exchange.good_bytes for exchange in own]
    )


def _each_once(packets: Sequence[ClassicPacket]) -> list[ClassicPacket]:
    """Return each packet once. Where files cover the same time, use only the one with the most packets."""
    by_file = defaultdict(list)
    for packet in sorted(packets):
        by_file[packet.file].append(packet)
    kept: list[ClassicPacket] = []
    covered: list[tuple[int, int]] = []
    for _, of_file in sorted(by_file.items(), key=lambda item: (-len(item[1]), item[0])):
        start, end = of_file[0].time_ns, of_file[-1].time_ns
        if all(end < other_start or other_end < start for other_start, other_end in covered):
            covered.append((start, end))
            kept += first_observations(of_file)
    return sorted(kept)


def _pair_up(packets: Sequence[ClassicPacket]) -> tuple[list[_Exchange], list[ClassicPacket]]:
    """Match packets with their repeats and ACKs. Also return the ACKs whose packet the capture lacks."""
    exchanges, stray_acks = [], []
    by_content: dict[tuple[str, int, int, bytes], _Exchange] = {}
    latest: dict[tuple[str, bool], _Exchange] = {}  # a broker's outcomes and deliveries interleave
    for packet in packets:
        content = (packet.sequence, packet.topic, packet.text)
        if packet.kind == Kind.ACK:
            exchange = by_content.get((packet.dst, *content))
            if exchange is None:
                stray_acks.append(packet)
                continue
            exchange.answered_ns = exchange.answered_ns if exchange.acks else packet.time_ns
            exchange.acks += 1
            continue
        channel_id = (packet.src, packet.kind == Kind.MESSAGE)
        exchange = by_content.get((packet.src, *content))
        if (
            packet.sequence
            and exchange
            and exchange is latest.get(channel_id)
            and exchange.packet.kind == packet.kind
        ):
            exchange.repeats.append(packet)
            if not exchange.acks:
                exchange.last_sent_ns = packet.time_ns
            continue
        exchanges.append(_Exchange(packet, packet.time_ns))
        latest[channel_id] = by_content[packet.src, *content] = exchanges[-1]
        request = latest.get((packet.dst, False))
        if request and packet.kind == Kind.MESSAGE and packet.text == NO_SUCH_TOPIC:
            request.refused = True
    return exchanges, stray_acks


def _half_rtts(exchanges: Sequence[_Exchange], src: str) -> Column:
    """Return the times from the packets of `src` to their ACKs.

    An ACK for a repeated packet could answer any copy, so it gives no sample."""
    clean = [e for e in exchanges if e.packet.src == src and e.copies == 1 and e.acks]
    return np.array([e.answered_ns - e.packet.time_ns for e in clean], np.int64)


def _round_trips(halves: Sequence[Column]) -> RoundTrips:
    rows, jitters = [], []
    for from_broker, samples_ns in zip((False, True), halves, strict=True):
        ns, weight = Histogram.of(samples_ns)
        rows.append(
            link_tables.HALF_RTTS.of(len(ns), flow=0, from_listener=from_broker, ns=ns, weight=weight)
        )
        jitters.append(jitter_of(samples_ns, 0, from_broker))
    return join_halves(np.concatenate(rows), jitters)


def _flight_ns(exchanges: Sequence[_Exchange], src: str) -> int:
    """Return the lowest one-way delay from the capture point to the end that `src` sends to."""
    samples_ns = _half_rtts(exchanges, src)
    return int(samples_ns.min()) // 2 if len(samples_ns) else 0


def _count(
    packets: Sequence[ClassicPacket],
    exchanges: Sequence[_Exchange],
    stray_acks: Sequence[ClassicPacket],
    src: str,
) -> Counts:
    own = [exchange for exchange in exchanges if exchange.packet.src == src]
    missed = sum(ack.dst == src for ack in stray_acks)
    # A repeat shows that something was lost or late, but not what, nor in which direction.
    lost = None if any(exchange.copies > 1 for exchange in exchanges) else 0
    return Counts(
        sent=sum(packet.src == src for packet in packets) + missed,
        lost=lost,
        lost_before=lost,
        lost_after=lost,
        undecided=sum(max(0, exchange.copies - exchange.acks) for exchange in own),
        missed_by_capture=missed,
        retransmitted=sum(exchange.copies - 1 for exchange in own),
        duplicated=None,
        reordered=None,
        repaired=None,
    )


def _broker(exchanges: Sequence[_Exchange]) -> str:
    for exchange in exchanges:
        if exchange.packet.kind == Kind.MESSAGE:
            return exchange.packet.src
        if exchange.packet.kind in _ONLY_CLIENTS_SEND:
            return exchange.packet.dst
    # Publications that draw no MESSAGE are deliveries, unless they go to the brokers' port.
    packet = exchanges[0].packet
    return packet.dst if packet.dst.endswith(f":{DEFAULT_PORT}") else packet.src


def _write_messages(
    exchanges: Sequence[_Exchange], broker: str, client: str, timeline: Timeline, output: Collector
) -> None:
    to_client_ns = _flight_ns(exchanges, broker)
    flight_ns = to_client_ns + _flight_ns(exchanges, client)
    created: dict[int, str] = {}
    subscribed: dict[int, set[str]] = defaultdict(set)
    for exchange in exchanges:
        packet = exchange.packet
        text = packet.text.decode(errors="replace")
        if exchange.refused and packet.src != broker:
            continue
        if packet.kind == Kind.CREATION:
            created[packet.topic] = text
        elif packet.kind == Kind.SUBSCRIPTION:
            subscribed[packet.topic].add(text)
        elif packet.kind == Kind.UNSUBSCRIPTION:
            for names in subscribed.values():
                names.discard(text)
        elif packet.kind == Kind.PUBLICATION and timeline.holds_one(packet.time_ns):
            if packet.src == broker:
                names = subscribed[packet.topic]  # the Java clients give all their subscriptions number 0
                name = min(names) if len(names) == 1 else None
                time_ns = exchange.last_sent_ns + to_client_ns
            else:
                name, time_ns = created.get(packet.topic), packet.time_ns - to_client_ns
            resend_ns = exchange.last_sent_ns - packet.time_ns
            message = ClassicMessage(
                time_ns,
                client,
                packet.src == broker,
                exchange.acks > 0,
                name,
                packet.topic,
                flight_ns,
                resend_ns,
            )
            output.write(
                classic_tables.CLASSIC_MESSAGES, (fingerprint(packet.text), fingerprint(broker)), message
            )
