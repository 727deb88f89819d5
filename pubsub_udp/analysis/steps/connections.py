"""Puts one connection together from its blocks: reports its two links, and passes its streams on."""

from collections.abc import Sequence

import numpy as np

from pubsub_udp.analysis.decoding.schema import WINDOWED_DIALECT
from pubsub_udp.analysis.grouping import fingerprint, groups, hexadecimal
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.handshakes import count_unnumbered
from pubsub_udp.analysis.steps.loss import Counts, count_numbered
from pubsub_udp.analysis.steps.round_trips import join_halves
from pubsub_udp.analysis.steps.tables import BlockTally, Carrier
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.header import Kind


def sum_up_connection(inbox: Inbox, outbox: Outbox) -> None:
    connection = _Connection(inbox)
    connection.report_links(outbox)
    connection.pass_on_publications(outbox)
    connection.pass_on_deliveries(outbox)


class _Connection:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._id = inbox.key.owner
        self._unnumbered = set(inbox.notes(tables.UNNUMBERED_PACKETS))
        self._names = {
            (name.from_listener, name.topic): name for name in sorted(inbox.notes(tables.CHANNEL_NAMES))
        }
        greeting = next((p for p in self._unnumbered if p.kind == Kind.RTS and p.name is not None), None)
        self._client = greeting.name if greeting else None
        self._instance = greeting.instance if greeting else self._id
        self._round_trips = _round_trips(inbox.rows(tables.HALF_TRIPS))
        self._median_trip_ns = self._round_trips.percentile(50) if len(self._round_trips.ns) else None

        tallies = inbox.notes(tables.BLOCK_TALLIES)
        shook_hands = any(packet.kind in (Kind.RTS, Kind.CTS) for packet in self._unnumbered)
        self._numbered: dict[bool, Counts] = {}
        self._has_holes = self._starts_late = False
        for from_listener in (False, True):
            blocks = [tally for tally in tallies if tally.from_listener == from_listener]
            from_start = shook_hands or _begins_at_one(blocks)
            counts = self._numbered[from_listener] = count_numbered(blocks, from_start)
            hides_packets = any(tally.hides_packets for tally in blocks)
            self._has_holes |= bool(counts.missed_by_capture) or hides_packets
            self._starts_late |= not from_start

    def report_links(self, outbox: Outbox) -> None:
        _, client, listener = min(self._inbox.notes(tables.ADDRESSES))
        client_went_on = self._numbered[False].sent > 0
        for from_listener, numbered in self._numbered.items():
            others = count_unnumbered(self._unnumbered, from_listener, client_went_on, self._median_trip_ns)
            counts = _add(numbered, others)
            if counts.sent:
                link = {
                    "src": listener if from_listener else client,
                    "dst": client if from_listener else listener,
                    "connection": hexadecimal(self._id),
                    "client": self._client,
                    "dialect": WINDOWED_DIALECT,
                    **vars(counts),
                    "rtt_ms": self._round_trips.summary_ms(),
                }
                outbox.note(tables.LINK_RESULTS, Key(self._id), link)

    def pass_on_publications(self, outbox: Outbox) -> None:
        for spans in groups(self._inbox.rows(tables.PUBLISHED_SPANS), "topic", "stream"):
            self._send_carrier(False, spans, outbox)

    def pass_on_deliveries(self, outbox: Outbox) -> None:
        spans = self._inbox.rows(tables.CHANNEL_SPANS)
        for of_stream in groups(spans[~spans["received"] | self._handed_on(spans)], "topic", "stream"):
            self._send_carrier(True, of_stream, outbox)
            name = self._names.get((True, int(of_stream["topic"][0])))
            # The instance outlasts a reconnection, so what is replayed to it counts once.
            subscriber = f"{self._instance} {name.subscription}" if name else f"{self._id}"
            rows = tables.SUBSCRIBER_SPANS.of(
                len(of_stream),
                subscriber=fingerprint(subscriber),
                has_holes=self._has_holes,
                **{column: of_stream[column] for column in ("received", "first", "last")},
            )
            outbox.send(tables.SUBSCRIBER_SPANS, Key(int(of_stream["stream"][0])), rows)

        if self._median_trip_ns is not None:
            # A packet's age is stamped as it leaves, so the whole flight is still to come.
            flight_ns = self._median_trip_ns // 2
            latencies = self._inbox.rows(tables.CHANNEL_LATENCIES)
            latencies = latencies[self._handed_on(latencies)]
            rows = tables.STREAM_LATENCIES.of(
                len(latencies), ns=latencies["ns"] + flight_ns, weight=latencies["weight"]
            )
            outbox.scatter(tables.STREAM_LATENCIES, rows, latencies["stream"])

    def _handed_on(self, rows: Column) -> Column:
        """A record that never arrived holds back all after it, unless it may be the capture that lacks it."""
        outstanding = self._inbox.rows(tables.OUTSTANDING)
        if self._has_holes or self._starts_late or not len(outstanding):
            return np.ones(len(rows), bool)
        outstanding = outstanding[np.lexsort((outstanding["sequence"], outstanding["topic"]))]
        lowest = outstanding[np.searchsorted(outstanding["topic"], rows["topic"]) % len(outstanding)]
        return np.asarray((lowest["topic"] != rows["topic"]) | (rows["mark"] < lowest["sequence"]))

    def _send_carrier(self, from_listener: bool, spans: Column, outbox: Outbox) -> None:
        topic = int(spans["topic"][0])
        named = self._names.get((from_listener, topic))
        first, last = int(spans["first"].min()), int(spans["last"].max())
        carrier = Carrier(from_listener, self._id, topic, named.name if named else None, first, last)
        outbox.note(tables.CARRIERS, Key(int(spans["stream"][0])), carrier)


def _begins_at_one(blocks: Sequence[BlockTally]) -> bool:
    return any(tally.seen and tally.lowest == 1 for tally in blocks)


def _round_trips(halves: Column) -> Histogram:
    """Each view cuts the path at its own point, so halves are joined within a view and then pooled."""
    joined = []
    for of_view in groups(halves, "view"):
        sides = (of_view[of_view["from_listener"] == from_listener] for from_listener in (False, True))
        joined.append(join_halves(*(Histogram(side["ns"], side["weight"]) for side in sides)))
    return Histogram.merged(joined)


def _add(one: Counts, other: Counts) -> Counts:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return Counts(*(None if None in pair else sum(pair) for pair in pairs))  # type: ignore[arg-type]
