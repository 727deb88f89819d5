"""Puts one connection together from its blocks: drafts its two links, and describes its channels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.decoding.schema import BYTE_USES, WINDOWED_DIALECT
from pubsub_udp.analysis.grouping import fingerprint, groups, hexadecimal, mix
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import link_tables, message_tables
from pubsub_udp.analysis.steps.bursts import Disruptions, find_disruptions
from pubsub_udp.analysis.steps.clock_faults import clock_faults
from pubsub_udp.analysis.steps.clocks import measure_paths, one_way_delays
from pubsub_udp.analysis.steps.ends import Ends
from pubsub_udp.analysis.steps.handshakes import count_unnumbered, unnumbered_size
from pubsub_udp.analysis.steps.link_tables import BlockTally, Event, LinkDraft
from pubsub_udp.analysis.steps.loss import Counts, count_numbered
from pubsub_udp.analysis.steps.message_tables import Carrier, Role
from pubsub_udp.analysis.steps.path_delays import PathDelays
from pubsub_udp.analysis.steps.round_trips import downstream_shares, join_halves
from pubsub_udp.wire.header import Kind


def sum_up_connection(inbox: Inbox, outbox: Outbox) -> None:
    if views := inbox.notes(link_tables.VIEWS):  # else only its names came, from outside the window
        connection = _Connection(inbox, views)
        connection.draft_links(outbox)
        connection.describe_channels(outbox)


class _Direction:
    def __init__(self, blocks: Sequence[BlockTally], shook_hands: bool) -> None:
        self.from_start = shook_hands or any(tally.seen and tally.lowest == 1 for tally in blocks)
        self.counts = count_numbered(blocks, self.from_start)
        self.hides_packets = any(tally.hides_packets for tally in blocks)
        self.is_seen = any(tally.seen for tally in blocks)
        starts = [tally.lowest for tally in blocks if tally.seen or not self.is_seen]
        self.lowest = 1 if self.from_start else min(starts, default=1)
        self.last_acked = max((tally.last_ack.largest for tally in blocks if tally.last_ack), default=0)
        lacks_recovered = any(tally.lacks_recovered for tally in blocks)
        self.has_holes = bool(self.counts.missed_by_capture) or self.hides_packets or lacks_recovered
        self.payload = max(0, sum(tally.sizes[BYTE_USES.index("payload")] for tally in blocks))
        self.has_repair = any(tally.shows_repair for tally in blocks)
        self._blocks = blocks

    def sizes(self, unnumbered: int) -> dict[str, int] | None:
        """Return the IP bytes by their use, or None if a snap length hides what some were for."""
        if self.hides_packets:
            return None
        sizes = {
            use: sum(tally.sizes[place] for tally in self._blocks) for place, use in enumerate(BYTE_USES)
        }
        # A batch's first fragment accounts for the overhead in later ones, which the capture may lack.
        excess = min(sizes["payload"], 0)
        return sizes | {
            "payload": sizes["payload"] - excess,
            "headers": sizes["headers"] + excess + unnumbered,
        }


class _Connection:
    def __init__(self, inbox: Inbox, views: Sequence[link_tables.View]) -> None:
        self._inbox = inbox
        self._id = inbox.key.owner
        self._views = views
        self._unnumbered = set(inbox.notes(link_tables.UNNUMBERED_PACKETS))
        greeting = min(inbox.notes(link_tables.GREETINGS), key=repr, default=None)
        self._is_sealed = bool(inbox.notes(link_tables.SEALING))
        self._ends = Ends(inbox, views, greeting.name if greeting else None)
        self._files = {view.view: view.file for view in views}
        self._paths = measure_paths(inbox, self._files)
        self._clock_faults = clock_faults(inbox, self._files)
        self._instance = greeting.instance if greeting else self._id
        halves = inbox.rows(link_tables.HALF_TRIPS)
        self._downstream_shares = downstream_shares(halves)
        jitters = inbox.notes(link_tables.JITTERS)
        self._round_trips = join_halves(halves[:0] if self._clock_faults else halves, jitters)
        samples = self._round_trips.samples
        self._median_trip_ns = samples.median() if len(samples.ns) else None

        tallies = inbox.notes(link_tables.BLOCK_TALLIES)
        shook_hands = any(packet.kind in (Kind.RTS, Kind.CTS) for packet in self._unnumbered)
        self._directions = {
            side: _Direction([tally for tally in tallies if tally.from_listener == side], shook_hands)
            for side in (False, True)
        }
        self._delays = PathDelays(inbox, (self._directions[False].payload, self._directions[True].payload))
        self._flight_ns = self._find_flight_ns()

    def _find_flight_ns(self) -> int:
        """Return half of the lowest round trip. The stamps give it less exactly, but without the capture."""
        if self._delays.is_known and self._median_trip_ns is not None:
            return int(self._round_trips.samples.ns.min()) // 2
        return self._delays.offset.uncertainty_ns if self._delays.offset else message_tables.UNKNOWN

    def draft_links(self, outbox: Outbox) -> None:
        if paths := self._paths:
            outbox.note(link_tables.COMPARISONS, Key(0), *(way for path in paths for way in path.comparisons))
        if self._clock_faults:
            outbox.note(results.CLOCK_FAULTS, Key(self._id), *self._clock_faults)
        shared = {
            "connection": hexadecimal(self._id),
            "client": self._ends.client,
            "between_brokers": self._ends.are_brokers,
            "sealed": self._is_sealed,
            "stamped": self._delays.is_stamped,
            "dialect": WINDOWED_DIALECT,
            "rtt_ms": self._round_trips.samples.summary_ms(),
            "jitter_ms": self._round_trips.jitter_ms,
            "first_ns": min(view.first_ns for view in self._views),
            "last_ns": max(view.last_ns for view in self._views),
        }
        client_went_on = self._directions[False].counts.sent > 0
        for from_listener, direction in self._directions.items():
            others = count_unnumbered(self._unnumbered, from_listener, client_went_on, self._median_trip_ns)
            counts = _add(direction.counts, others)
            if counts.sent:
                key = Key(self._id, int(from_listener))
                figures = {
                    **self._ends.towards(from_listener)._asdict(),
                    "one_way_ms": one_way_delays(paths, from_listener).summary_ms() if paths else None,
                    **shared,
                    **vars(counts),
                    "bytes": direction.sizes(unnumbered_size(self._unnumbered, from_listener)),
                    **self._disruptions(key, outbox),
                }
                is_judged = direction.counts.lost is not None and direction.is_seen
                draft = LinkDraft(
                    figures, self._files, shows_records=is_judged and not direction.hides_packets
                )
                outbox.note(link_tables.LINK_DRAFTS, key, draft)

    def _disruptions(self, link: Key, outbox: Outbox) -> dict[str, Any]:
        direction = self._directions[bool(link.part)]
        runs = self._inbox.rows(link_tables.LOST_RUNS)
        found = Disruptions(None, None, runs[:0])
        if direction.last_acked:
            own = runs[runs["from_listener"] == link.part]
            found = find_disruptions(own, direction.lowest, direction.last_acked, self._median_trip_ns or 0)
        if len(found.examples):
            places = found.examples[["first", *link_tables.PLACE_COLUMNS]].tolist()
            outbox.note(link_tables.EXAMPLES, link, *((int(Event.OUTAGE), *place) for place in places))
        return {"loss_bursts": found.loss_bursts, "outages": found.outages}

    def describe_channels(self, outbox: Outbox) -> None:
        """To each block of messages that a channel carried, and to each of its streams."""
        names = {
            name.topic * 2 + name.from_listener: name
            for name in sorted(self._inbox.notes(link_tables.CHANNEL_NAMES))
        }
        spans: dict[tuple[int, int], tuple[int, int]] = {}
        carried = self._inbox.rows(link_tables.CARRIED)
        provisional = set(carried["stream"][carried["is_provisional"]].tolist())
        for lane, stream, first, last in carried[["lane", "stream", "first", "last"]].tolist():
            lowest, highest = spans.get((lane, stream), (first, last))
            spans[lane, stream] = min(first, lowest), max(last, highest)
        # A GAP that names no stream is about its whole topic, which may have several channels.
        cut_off = {
            names[lane].name if lane in names else lane
            for lane in self._inbox.notes(link_tables.CUT_OFF_LANES)
        }
        # Sealing hides which channels share a topic.
        may_all_be_cut_off = self._is_sealed and bool(cut_off)
        for (lane, stream), span in spans.items():
            name = names[lane].name if lane in names else None
            role = self._ends.role(bool(lane % 2))
            hop = self._ends.towards(bool(lane % 2)) if role == Role.FORWARDING else None
            was_cut_off = role == Role.DELIVERING and (may_all_be_cut_off or (name or lane) in cut_off)
            carrier = Carrier(role, hop, was_cut_off, self._id, lane // 2, name, *span, stream in provisional)
            outbox.note(message_tables.CARRIERS, Key(stream), carrier)
        self._ends.send_sightings(outbox)
        if self._ends.are_brokers and not self._paths:
            self._ends.send_forwards(spans, outbox)
        subscribers = self._subscribers(spans, names)
        routes = {way: self._route(*way) for way in {(lane, who) for (lane, _), who in subscribers.items()}}
        for rows in groups(carried, "lane", "stream", "block"):
            lane, stream, block = rows[["lane", "stream", "block"]][0].tolist()
            key, route = Key(stream, 0, block), routes[lane, subscribers[lane, stream]]
            outbox.send(message_tables.ROUTES, key, route)
            self._delays.send(key, int(route["channel"][0]), bool(lane % 2), rows, outbox)

    def _subscribers(
        self, carried: Iterable[tuple[int, int]], names: Mapping[int, link_tables.ChannelName]
    ) -> dict[tuple[int, int], str]:
        """By lane and stream. The instance outlasts a reconnection, so what is replayed to it counts once."""
        subscribers = {}
        channels: Counter[tuple[int, int]] = Counter()
        for lane, stream in sorted(carried):
            if self._is_sealed:
                # Subscription ids are hidden, but each subscription gets a stream on a channel of its own.
                channels[lane % 2, stream] += 1
                subscribers[lane, stream] = f"{self._instance} channel {channels[lane % 2, stream]}"
            elif lane in names:
                subscribers[lane, stream] = f"{self._instance} {names[lane].subscription}"
            else:
                subscribers[lane, stream] = f"{self._id}"
        return subscribers

    def _route(self, lane: int, subscriber: str) -> Any:
        from_listener, directions = bool(lane % 2), self._directions.values()
        clock_doubt_ns = max((path.uncertainty_ns for path in self._paths), default=0)
        return message_tables.ROUTES.of(
            1,
            channel=mix(np.array([self._id]), np.array([lane])),
            **self._ends.route_columns[from_listener],
            subscriber=fingerprint(subscriber),
            is_sealed=self._is_sealed,
            connection=self._id,
            flight_ns=self._flight_ns,
            downstream_share=self._downstream_shares[from_listener],
            clock_doubt_ns=0 if self._delays.is_stamped else clock_doubt_ns,
            is_seen_at_sender=not (self._downstream_shares[not from_listener] or self._clock_faults),
            is_seen_at_receiver=not (self._downstream_shares[from_listener] or self._clock_faults),
            is_stamped=self._delays.is_stamped,
            has_repair=self._directions[from_listener].has_repair,
            has_holes=any(side.has_holes for side in directions),
            hides_packets=self._directions[True].hides_packets,
            starts_late=not all(side.from_start for side in directions),
        )


def _add(one: Counts, other: Counts) -> Counts:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return Counts(*(None if None in pair else sum(pair) for pair in pairs))  # type: ignore[arg-type]
