"""Puts one connection together from its blocks: drafts its two links, and describes its channels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.decoding.schema import BYTE_USES, WINDOWED_DIALECT
from pubsub_udp.analysis.groups import Group, Key
from pubsub_udp.analysis.keys import fingerprint, groups, hexadecimal, mix
from pubsub_udp.analysis.stages import client_tables, link_tables, message_tables
from pubsub_udp.analysis.stages.bursts import Disruptions, find_disruptions
from pubsub_udp.analysis.stages.client_links import bins_since, handshakes_of, write_client_bins
from pubsub_udp.analysis.stages.clock_faults import clock_faults
from pubsub_udp.analysis.stages.clocks import measure_paths, one_way_delays
from pubsub_udp.analysis.stages.credit import write_credit_waits
from pubsub_udp.analysis.stages.ends import ConnectionEndpoints, greeting_of
from pubsub_udp.analysis.stages.events import write_events
from pubsub_udp.analysis.stages.handshakes import count_unnumbered, unnumbered_size
from pubsub_udp.analysis.stages.link_tables import BlockSummary, Event, Example
from pubsub_udp.analysis.stages.loss import Counts, count_numbered
from pubsub_udp.analysis.stages.message_tables import Role, StreamChannel
from pubsub_udp.analysis.stages.path_delays import PathDelays
from pubsub_udp.analysis.stages.round_trips import downstream_shares, join_halves
from pubsub_udp.wire.header import Kind

_A_FEW: Final = 8  # An unseen direction with more datagrams than this is missing from the capture.
# A message needs this long, beyond two round trips, to be resent and acknowledged.
_SETTLING_NS: Final = 10**9


def summarise_connection(group: Group, output: Collector) -> None:
    write_events(group, output)
    if flows := group.rows(link_tables.FLOWS):  # Otherwise it lies outside the window.
        connection = _Connection(group, flows)
        connection.write_partial_links(output)
        connection.describe_channels(output)
        connection.describe_ends(output)
        connection.tell_client(output)


class _Direction:
    def __init__(self, blocks: Sequence[BlockSummary], shook_hands: bool) -> None:
        self.from_start = shook_hands or any(summary.seen and summary.lowest == 1 for summary in blocks)
        self.counts = count_numbered(blocks, self.from_start)
        self.hides_packets = any(summary.hides_packets for summary in blocks)
        self.seen = sum(summary.seen for summary in blocks)
        self.is_seen = self.seen > 0
        starts = [summary.lowest for summary in blocks if summary.seen or not self.is_seen]
        self.lowest = 1 if self.from_start else min(starts, default=1)
        self.last_acked = max((summary.last_ack.largest for summary in blocks if summary.last_ack), default=0)
        lacks_recovered = any(summary.lacks_recovered for summary in blocks)
        self.has_holes = bool(self.counts.missed_by_capture) or self.hides_packets or lacks_recovered
        self.payload = max(0, sum(summary.sizes[BYTE_USES.index("payload")] for summary in blocks))
        self.has_repair = any(summary.shows_repair for summary in blocks)
        self._blocks = blocks

    def sizes(self, unnumbered: int) -> dict[str, int] | None:
        """Return the IP bytes by their use, or None if a snap length hides what some were for."""
        if self.hides_packets:
            return None
        sizes = {
            use: sum(summary.sizes[place] for summary in self._blocks) for place, use in enumerate(BYTE_USES)
        }
        # These are stored rows of the first release, which had no sizes.
        if self.is_seen and not any(sizes.values()):
            return None
        # A batch's first fragment accounts for the overhead in later ones, which the capture may lack.
        excess = min(sizes["payload"], 0)
        return sizes | {
            "payload": sizes["payload"] - excess,
            "headers": sizes["headers"] + excess + unnumbered,
        }


class _Connection:
    def __init__(self, group: Group, flows: Sequence[link_tables.Flow]) -> None:
        self._group = group
        (self._id,) = group.key
        self._flows = flows
        unnumbered, since_ns = group.rows(link_tables.UNNUMBERED_PACKETS), group.timeline.since_ns or 0
        self._unnumbered = {packet for packet in unnumbered if group.timeline.holds_one(packet.time_ns)}
        self._earlier_attempts = max(
            (each.number for each in unnumbered if each.kind == Kind.RTS and each.time_ns < since_ns),
            default=0,
        )
        greeting = greeting_of(group)
        self._is_sealed = bool(group.rows(link_tables.SEALING))
        self._ends = ConnectionEndpoints(group, flows, greeting.name)
        self._files = {flow.flow: flow.file for flow in flows}
        self._paths = measure_paths(group, self._files)
        self._clock_faults = clock_faults(group, self._files)
        self._instance = greeting.instance
        self._lost_runs = group.array(link_tables.LOST_RUNS)
        halves = group.array(link_tables.HALF_RTTS)
        self._downstream_shares = downstream_shares(halves)
        jitters = group.rows(link_tables.JITTERS)
        self._round_trips = join_halves(halves[:0] if self._clock_faults else halves, jitters)
        samples = self._round_trips.samples
        self._median_trip_ns = samples.median() if len(samples.ns) else None

        summaries = group.rows(link_tables.BLOCK_SUMMARIES)
        shook_hands = any(packet.kind in (Kind.RTS, Kind.CTS) for packet in self._unnumbered)
        self._directions = {
            side: _Direction([summary for summary in summaries if summary.from_listener == side], shook_hands)
            for side in (False, True)
        }
        self._delays = PathDelays(group, (self._directions[False].payload, self._directions[True].payload))
        self._flight_ns = self._find_flight_ns()
        self._bins = group.columns(client_tables.LINK_BINS)
        self._summary = self._summarise()

    def _summarise(self) -> client_tables.Connection:
        group, ends = self._group, self._ends.towards(False)
        first_ns = min(flow.first_ns for flow in self._flows)
        (identity,) = group.rows(client_tables.IDENTITY)
        closes = (each.time_ns for each in group.rows(link_tables.EVENT_PACKETS) if each.kind == Kind.CLOSE)
        return client_tables.Connection(
            id=self._id,
            identity=identity,
            client=self._ends.client,
            caller=ends.src_broker or ends.src,
            listener=ends.dst_broker or self._ends.address_of(identity.listener),
            are_brokers=self._ends.are_brokers,
            incarnation=max(group.rows(link_tables.INCARNATIONS), default=0),
            keepalive_ns=max((ms * 10**6 for ms in group.rows(client_tables.KEEPALIVES)), default=None),
            first_ns=first_ns,
            last_ns=max(flow.last_ns for flow in self._flows),
            closed_ns=min(filter(group.timeline.holds_one, closes), default=None),
            since_ns=bins_since(self._bins, sum(each.seen for each in self._directions.values())),
            flight_ns=None if self._flight_ns == message_tables.UNKNOWN else self._flight_ns,
            is_stamped=self._delays.is_stamped,
            is_one_sided=any(
                not each.is_seen and each.counts.sent > _A_FEW for each in self._directions.values()
            ),
            is_seen_at_client=not self._downstream_shares[True],
            is_seen_at_listener=not self._downstream_shares[False],
            payloads=tuple(direction.payload for direction in self._directions.values()),
            handshakes=handshakes_of(self._unnumbered, self._directions[False].counts.sent > 0),
        )

    def tell_client(self, output: Collector) -> None:
        key = (self._summary.identity.client,)
        output.write(client_tables.CLIENT_CONNECTIONS, key, self._summary)
        output.write(client_tables.CLIENT_FILES, key, *map(results.FlowFile._make, self._files.items()))
        write_client_bins(self._bins, self._summary, self._delays, output)
        if not self._ends.are_brokers:
            to_broker_ns, to_client_ns = (
                round((self._median_trip_ns or 0) * share) for share in self._downstream_shares.values()
            )
            write_credit_waits(self._group, self._summary, (to_broker_ns, to_client_ns), output)

    def _find_flight_ns(self) -> int:
        """Return half of the lowest round trip.

        If the capture times none, use the stamps, which are less exact."""
        if self._delays.is_known and self._median_trip_ns is not None:
            return int(self._round_trips.samples.ns.min()) // 2
        return self._delays.offset.uncertainty_ns if self._delays.offset else message_tables.UNKNOWN

    def write_partial_links(self, output: Collector) -> None:
        for path in (paths := self._paths):
            files = sorted(fingerprint(comparison.one) for comparison in path.comparisons)
            output.write(link_tables.COMPARISONS, tuple(files), *path.comparisons)
        output.write(results.CLOCK_FAULTS, (), *self._clock_faults)
        shared = {
            "connection": hexadecimal(self._id),
            "client": self._ends.client,
            "between_brokers": self._ends.are_brokers,
            "sealed": self._is_sealed,
            "stamped": self._delays.is_stamped,
            "dialect": WINDOWED_DIALECT,
            "rtt_ms": self._round_trips.samples.summary_ms(),
            "jitter_ms": self._round_trips.jitter_ms,
            "first_ns": self._summary.first_ns,
            "last_ns": self._summary.last_ns,
        }
        client_went_on = self._directions[False].counts.sent > 0
        for from_listener, direction in self._directions.items():
            others = count_unnumbered(
                self._unnumbered, from_listener, client_went_on, self._median_trip_ns, self._earlier_attempts
            )
            counts = _add(direction.counts, others)
            if counts.sent:
                key = (self._id, int(from_listener))
                figures = {
                    **self._ends.towards(from_listener)._asdict(),
                    "one_way_ms": one_way_delays(paths, from_listener).summary_ms() if paths else None,
                    **shared,
                    **vars(counts),
                    "bytes": direction.sizes(unnumbered_size(self._unnumbered, from_listener)),
                    **self._disruptions(key, output),
                }
                is_judged = direction.counts.lost is not None and direction.is_seen
                figures["shows_records"] = is_judged and not direction.hides_packets
                output.write(link_tables.PARTIAL_LINKS, key, figures)
                output.write(link_tables.LINK_FILES, key, *{flow.flow: flow for flow in self._flows}.values())

    def describe_ends(self, output: Collector) -> None:
        """Write what the tables of datagrams and messages need to know of the connection."""
        client, offset = self._ends.client, self._delays.offset
        for from_listener, direction in self._directions.items():
            hop, sign = self._ends.towards(from_listener), -1 if from_listener else 1
            ends = results.LinkEnds(self._id, from_listener, client, hop.src, hop.dst, direction.lowest)
            if offset:
                ends = ends._replace(
                    offset_ns=sign * offset.start_offset_ns,
                    offset_at_ns=offset.start_ns,
                    drift=sign * offset.drift,
                )
            output.write(results.LINK_ENDS, (), ends)
        output.write(results.FLOW_FILES, (), *map(results.FlowFile._make, self._files.items()))

    def _disruptions(self, link: Key, output: Collector) -> dict[str, Any]:
        direction = self._directions[bool(link[1])]
        runs = self._lost_runs
        found = Disruptions(None, None, runs[:0])
        if direction.last_acked:
            own = runs[runs["from_listener"] == link[1]]
            found = find_disruptions(own, direction.lowest, direction.last_acked, self._median_trip_ns or 0)
        if len(found.examples):
            places = found.examples[["first", *link_tables.PLACE_COLUMNS]].tolist()
            output.write(link_tables.EXAMPLES, link, *(Example(Event.OUTAGE, *place) for place in places))
        return {"loss_bursts": found.loss_bursts, "outages": found.outages}

    def describe_channels(self, output: Collector) -> None:
        """Describe each channel to the blocks of messages that it carried, and to each of its streams."""
        names = {
            name.topic * 2 + name.from_listener: name
            for name in sorted(self._group.rows(link_tables.CHANNEL_NAMES))
        }
        spans: dict[tuple[int, int], tuple[int, int, int, int]] = {}
        carried = self._group.array(link_tables.CARRIED)
        provisional = set(carried["stream"][carried["is_provisional"]].tolist())
        columns = ["channel_id", "stream", "first", "last", "first_ns", "last_ns"]
        for channel_id, stream, *span in carried[columns].tolist():
            known = spans.get((channel_id, stream), span)
            first, last, first_ns, last_ns = zip(known, span, strict=True)
            spans[channel_id, stream] = min(first), max(last), min(first_ns), max(last_ns)
        ended = set(self._group.rows(client_tables.ENDED_CHANNEL_IDS))
        # A GAP that names no stream is about its whole topic, which may have several channels.
        cut_off = {
            names[channel_id].name if channel_id in names else channel_id
            for channel_id in self._group.rows(link_tables.CUT_OFF_CHANNEL_IDS)
        }
        # Sealing hides which channels share a topic.
        may_all_be_cut_off = self._is_sealed and bool(cut_off)
        for (channel_id, stream), span in spans.items():
            name = names[channel_id].name if channel_id in names else None
            role = self._ends.role(bool(channel_id % 2))
            hop = self._ends.towards(bool(channel_id % 2)) if role == Role.FORWARDING else None
            was_cut_off = role == Role.DELIVERING and (may_all_be_cut_off or (name or channel_id) in cut_off)
            channel = StreamChannel(
                role,
                hop,
                was_cut_off,
                self._id,
                channel_id // 2,
                name,
                *span[:2],
                stream in provisional,
                self._summary.identity.client,
                *span[2:],
                channel_id in ended,
            )
            output.write(message_tables.STREAM_CHANNELS, (stream,), channel)
        self._ends.write_observations(output)
        if self._ends.are_brokers and not self._paths:
            self._ends.write_forwards(spans, output)
        subscribers = self._subscribers(spans, names)
        routes = {
            way: self._route(*way)
            for way in {(channel_id, who) for (channel_id, _), who in subscribers.items()}
        }
        for rows in groups(carried, "channel_id", "stream", "block"):
            channel_id, stream, block = rows[["channel_id", "stream", "block"]][0].tolist()
            key, route = (stream, block), routes[channel_id, subscribers[channel_id, stream]].copy()
            route["settled_ns"] = min(
                route["settled_ns"][0], rows["last_ns"].max()
            )  # The cap keeps an old block's route from changing as the capture grows.
            output.write_array(message_tables.ROUTES, key, route)
            self._delays.write(key, int(route["channel"][0]), bool(channel_id % 2), rows, output)

    def _subscribers(
        self, carried: Iterable[tuple[int, int]], names: Mapping[int, link_tables.ChannelName]
    ) -> dict[tuple[int, int], str]:
        """Return the subscriber for each channel id and stream.

        A client's instance id outlasts a reconnection, so a message that is replayed to it counts once."""
        subscribers = {}
        channels: Counter[tuple[int, int]] = Counter()
        for channel_id, stream in sorted(carried):
            if self._is_sealed:
                # Subscription ids are hidden, but each subscription gets a stream on a channel of its own.
                channels[channel_id % 2, stream] += 1
                subscribers[channel_id, stream] = (
                    f"{self._instance} channel {channels[channel_id % 2, stream]}"
                )
            elif channel_id in names:
                subscribers[channel_id, stream] = f"{self._instance} {names[channel_id].subscription}"
            else:
                subscribers[channel_id, stream] = f"{self._id}"
        return subscribers

    def _route(self, channel_id: int, subscriber: str) -> Any:
        from_listener, directions = bool(channel_id % 2), self._directions.values()
        summary = self._summary
        clock_uncertainty_ns = max((path.uncertainty_ns for path in self._paths), default=0)
        return message_tables.ROUTES.of(
            1,
            channel=mix(np.array([self._id]), np.array([channel_id])),
            **self._ends.route_columns[from_listener],
            subscriber=fingerprint(subscriber),
            client=summary.identity.client,
            settled_ns=(summary.closed_ns or summary.identity.end_ns) - _SETTLING_NS - 4 * self._flight_ns,
            incarnation=summary.incarnation,
            is_sealed=self._is_sealed,
            connection=self._id,
            flight_ns=self._flight_ns,
            downstream_share=self._downstream_shares[from_listener],
            clock_uncertainty_ns=0 if self._delays.is_stamped else clock_uncertainty_ns,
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
