"""Extracts, from a batch of packets, the tables that the stages read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector, Written
from pubsub_udp.analysis.decoding.framing import MAX_NUMBER
from pubsub_udp.analysis.decoding.schema import CLASSIC_DIALECT, WINDOWED_DIALECT
from pubsub_udp.analysis.keys import NEVER, factorize, fingerprint, mix
from pubsub_udp.analysis.spans import cut_at_border
from pubsub_udp.analysis.stages import classic_tables, client_tables, link_tables, message_tables
from pubsub_udp.analysis.stages.blocks import BLOCK, INDEX_BLOCK, number_blocks, sequence_blocks
from pubsub_udp.analysis.stages.events import EVENT_KINDS, GAP_REASONS
from pubsub_udp.analysis.stages.packets import Packets, map_texts
from pubsub_udp.analysis.stamps import TICK_NS
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.columns import Column, ragged
from pubsub_udp.wire.control import GapReason
from pubsub_udp.wire.handshake import Verdict
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.peering import CODECS
from pubsub_udp.wire.repair import WINDOW

_MAX_AGE_US: Final = 1 << 50  # keeps nanoseconds within 64 bits
_MAX_COUNT: Final = (1 << 32) - 1
# Only a ring's members exchange these kinds. REDIRECT is left out, since a ring's clients get it too.
_OF_A_RING: Final = range(Kind.STANDING, Kind.HELD + 1)
_IS_PEERING: Final = np.isin(np.arange(256), [*CODECS, Kind.RECEIPT, *_OF_A_RING])
_IS_EVENT: Final = np.isin(np.arange(256), EVENT_KINDS)
UNUSED_COLUMNS: Final = {"offset", "size", "kind_name", "ack_later", "ack_confirmations"}


def extract_tables(timeline: Timeline, batches: Iterable[pa.RecordBatch]) -> Iterator[Written]:
    output = Collector()
    for batch in batches:
        _gather(_by_one_clock(batch, timeline), timeline, output)
        yield from output.drain_if_full()
    yield from output.drain()


def _gather(batch: pa.RecordBatch, timeline: Timeline, output: Collector) -> None:
    if (classic := _of_dialect(batch, CLASSIC_DIALECT)).num_rows:
        _classic_packets(classic, output)
    if not (windowed := _of_dialect(batch, WINDOWED_DIALECT)).num_rows:
        return
    packets = Packets(windowed)
    _names(packets, output)  # Names hold within the window, even if they were given outside it.
    _bindings(packets, output)
    _peering(packets, output)
    _sealing(packets, output)
    _event_packets(packets, output)  # a connection before the window makes one within it a reconnection
    _unnumbered(packets, output)  # Attempts before the window then do not count as lost.
    held = timeline.holds(packets["time_ns"])
    if held.any():
        packets = packets if held.all() else Packets(windowed.filter(held))
        _acks(packets, timeline.message is not None, output)
        if timeline.message is not None:
            _gaps_with(timeline.message, packets, output)
        for gather in (_flows, _observations, _repairs):
            gather(packets, output)
        for gather in (_chunks, _delays, _streams, _bound_records, _gaps, _cut_offs, _credits):
            gather(packets, output)


def _by_one_clock(batch: pa.RecordBatch, timeline: Timeline) -> pa.RecordBatch:
    if not timeline.clocks:
        return batch
    files = pc.dictionary_encode(batch["file"])
    frame, time_ns = batch["frame"].to_numpy(), batch["time_ns"].to_numpy().copy()
    for code, file in enumerate(files.dictionary.to_pylist()):
        if clock := timeline.clocks.get(file):
            rows = files.indices.to_numpy() == code
            time_ns[rows] = clock.corrected(frame[rows], time_ns[rows])
    return batch.set_column(batch.schema.get_field_index("time_ns"), "time_ns", pa.array(time_ns))


def _of_dialect(batch: pa.RecordBatch, dialect: str) -> pa.RecordBatch:
    wanted = map_texts(batch["dialect"], lambda text: text == dialect).astype(bool)
    return batch if wanted.all() else batch.filter(wanted) if wanted.any() else batch.slice(0, 0)


def _classic_packets(batch: pa.RecordBatch, output: Collector) -> None:
    flows = defaultdict(list)
    for values in zip(
        *(batch[name].to_pylist() for name in classic_tables.ClassicPacket._fields), strict=True
    ):
        packet = classic_tables.ClassicPacket(*values)
        flows[min(packet.src, packet.dst), max(packet.src, packet.dst)].append(packet)
    for addresses, packets in flows.items():
        output.write(classic_tables.CLASSIC_PACKETS, tuple(map(fingerprint, addresses)), *packets)


def _names(packets: Packets, output: Collector) -> None:
    named = packets.has("name")
    rows = np.flatnonzero(packets.has("instance"))
    for connection, *values in set(packets.objects(rows, *link_tables.ClientHello._fields)):
        output.write(link_tables.GREETINGS, (connection,), greeting := link_tables.ClientHello(*values))
        name = fingerprint(greeting.name) if greeting.name else 0
        output.write(client_tables.CALLERS, (0,), client_tables.Caller(connection, name, greeting.instance))
    for connection, ms in set(packets.objects(np.flatnonzero(packets.has("keepalive_ms")), "keepalive_ms")):
        output.write(client_tables.KEEPALIVES, (connection,), ms)
    rows = np.flatnonzero(named & (packets["kind"] == Kind.CTS))
    for connection, name in set(packets.objects(rows, "name")):
        output.write(link_tables.LISTENER_NAMES, (connection,), name)
    rows = np.flatnonzero(packets.has("incarnation") & (packets["verdict"] == Verdict.ACCEPT))
    for connection, incarnation in set(packets.objects(rows, "incarnation")):
        output.write(link_tables.INCARNATIONS, (connection,), incarnation)
    rows = np.flatnonzero(named & packets.on_topic & (packets["kind"] == Kind.CREATION))
    for connection, *values in set(packets.objects(rows, *link_tables.ChannelName._fields)):
        output.write(link_tables.CHANNEL_NAMES, (connection,), link_tables.ChannelName(*values))


def _bindings(packets: Packets, output: Collector) -> None:
    rows = np.flatnonzero(packets.on_topic & packets.has("binding") & packets.has("stream"))
    if not len(rows):
        return
    provisional, stream = packets.provisional_stream[rows], packets["stream"][rows]
    chosen = factorize(provisional, stream)[1]
    bound = link_tables.BOUND_STREAMS.of(len(chosen), provisional=provisional[chosen], stream=stream[chosen])
    rows = rows[chosen]
    output.scatter(link_tables.BOUND_STREAMS, bound, packets.connection[rows], packets.channel_id[rows])


def _peering(packets: Packets, output: Collector) -> None:
    """Mark the connections between brokers.

    Each batch there gets a RECEIPT or a HELD, so no handshake is needed."""
    is_peering = _IS_PEERING[packets["kind"]] | (packets["routing"] != 0)
    for connection in np.unique(packets.connection[is_peering]).tolist():
        output.write(link_tables.PEERING, (connection,), True)
        output.write(client_tables.BROKER_CONNECTIONS, (0,), connection)


def _sealing(packets: Packets, output: Collector) -> None:
    for connection in np.unique(packets.connection[packets["sealed"]]).tolist():
        output.write(link_tables.SEALING, (connection,), True)


def _extremes(codes: Column, examples: Column, low: Column, high: Column) -> tuple[Column, Column]:
    lowest, highest = low[examples], high[examples]
    np.minimum.at(lowest, codes, low)
    np.maximum.at(highest, codes, high)
    return lowest, highest


def _flows(packets: Packets, output: Collector) -> None:
    rows = packets.where(np.ones(len(packets.flow), bool))
    codes, leaders = factorize(packets.connection[rows], packets.flow[rows])
    time_ns, rows = packets["time_ns"][rows], rows[leaders]
    first, last = _extremes(codes, leaders, time_ns, time_ns)
    ends = [packets.addresses(name, rows) for name in ("src", "dst")]
    sightings = {
        "connection": packets.connection[rows],
        "client": np.where(packets["from_listener"][rows], ends[1], ends[0]),
        "listener": np.where(packets["from_listener"][rows], ends[0], ends[1]),
        "first_ns": first,
        "last_ns": last,
    }
    output.write_array(client_tables.SIGHTINGS, (0,), sightings)
    described = packets.objects(rows, "from_listener", "src", "dst", "file")
    for (connection, from_listener, src, dst, file), first_ns, last_ns, flow in zip(
        described, first.tolist(), last.tolist(), packets.flow[rows].tolist(), strict=True
    ):
        client, listener = (dst, src) if from_listener else (src, dst)
        output.write(
            link_tables.FLOWS,
            (connection,),
            link_tables.Flow(first_ns, last_ns, client, listener, file, flow),
        )


def _unnumbered(packets: Packets, output: Collector) -> None:
    rows = np.flatnonzero(~packets.is_numbered)
    ip_sizes = sum(packets.members("datagram_bytes", rows).values(), np.zeros(len(rows), np.int64)).tolist()
    described = packets.objects(rows, *link_tables.Unnumbered._fields[:-1])
    for (connection, *values), ip_size in set(zip(described, ip_sizes, strict=True)):
        packet = link_tables.Unnumbered._make([*values, ip_size])
        output.write(link_tables.UNNUMBERED_PACKETS, (connection,), packet)


def _event_packets(packets: Packets, output: Collector) -> None:
    rows = np.flatnonzero(_IS_EVENT[packets["kind"]] & (packets["record_start"] == 0))
    for connection, *values in packets.objects(rows, *link_tables.EventPacket._fields) if len(rows) else ():
        output.write(link_tables.EVENT_PACKETS, (connection,), link_tables.EventPacket(*values))


def _observations(packets: Packets, output: Collector) -> None:
    resent, hides_packets = packets["retransmission"], packets["hides_packets"]
    rows = packets.where(packets.is_numbered & (packets["starts_datagram"] | resent | hides_packets))
    marks = (
        resent * np.uint8(link_tables.RESENT)
        | hides_packets * np.uint8(link_tables.HIDES_PACKETS)
        | packets["hides_datagrams"] * np.uint8(link_tables.HIDES_DATAGRAMS)
        | (packets["kind"] > Kind.NAK) * np.uint8(link_tables.WANTS_ACK)
        | packets["starts_datagram"] * np.uint8(link_tables.STARTS_DATAGRAM)
        | packets["compact"] * np.uint8(link_tables.IS_COMPACT)
    )
    chosen, blocks = number_blocks(packets["number"][rows])
    rows = rows[chosen]
    observations = dict(
        number=packets["number"][rows] - blocks * BLOCK,
        marks=marks[rows],
        stamp=np.where(packets.has("stamp")[rows], packets["stamp"][rows], link_tables.NO_STAMP),
        flow=packets.flow[rows],
        frame=packets["frame"][rows],
        time_ns=packets["time_ns"][rows],
        **packets.members("datagram_bytes", rows),
    )
    output.scatter(
        link_tables.OBSERVATIONS,
        observations,
        packets.connection[rows],
        packets["from_listener"][rows],
        blocks,
    )


def _acks(packets: Packets, with_frames: bool, output: Collector) -> None:
    """Write each ACK and its ranges to the opposite link, whose datagrams it reports on."""
    largest, received = packets["ack_largest"], packets["ack_received"]
    rows = packets.where((received > 0) & (received <= largest) & (largest < MAX_NUMBER))
    chosen, blocks = number_blocks(largest[rows])
    rows = rows[chosen]
    key = (packets.connection[rows], ~packets["from_listener"][rows], blocks)
    number = largest[rows] - blocks * BLOCK
    held_ns = packets["ack_held_us"][rows] * 1000
    acks = {
        "number": number,
        "flow": packets.flow[rows],
        "frame": packets["frame"][rows] if with_frames else np.zeros_like(rows),
        "prompt_ns": packets["time_ns"][rows] - held_ns,
        "arrived_ns": np.where(packets.has("stamp")[rows], packets["stamp"][rows] * TICK_NS - held_ns, NEVER),
        "holes": largest[rows] - received[rows],
        "duplicated": packets["ack_duplicated"][rows],
    }
    output.scatter(link_tables.ACKS, acks, *key)

    counts, items = packets.lists("ack_ranges", rows)
    arrived, missing = (items.field(name).to_numpy() for name in ("arrived", "missing"))
    ack, place = ragged(counts)
    depth = np.cumsum(arrived + missing) - arrived - missing
    end = number[ack] + 1 - (depth - depth[np.arange(len(ack)) - place])
    kept = np.flatnonzero(end > 0)
    start = (end - arrived)[kept]
    ranges = {"floor": np.maximum(start - missing[kept], 0), "start": np.maximum(start, 0), "end": end[kept]}
    output.scatter(link_tables.ACK_RANGES, ranges, *(column[ack[kept]] for column in key))


def _repairs(packets: Packets, output: Collector) -> None:
    rows = np.flatnonzero(packets.is_numbered & (packets.has("distance") | packets.has("covered")))
    if not len(rows):
        return
    chosen, blocks = number_blocks(packets["number"][rows])
    rows = rows[chosen]
    repairs = link_tables.REPAIRS.of(
        len(rows),
        number=packets["number"][rows] - blocks * BLOCK,
        distance=np.minimum(packets["distance"][rows], 2 * BLOCK),
        covered=packets["covered"][rows] & (1 << WINDOW) - 1,
    )
    output.scatter(
        link_tables.REPAIRS, repairs, packets.connection[rows], packets["from_listener"][rows], blocks
    )


def _chunks(packets: Packets, output: Collector) -> None:
    """Write each chunk to the block of its datagram, where it is known whether that arrived."""
    rows = packets.where(packets.is_chunk)
    number = packets["number"][rows]
    blocks = number // BLOCK
    first, kind = packets["first_index"][rows], packets["kind"][rows]
    skipped = np.clip(first - 1 - packets["previous_index"][rows], 0, _MAX_COUNT)
    chunks = {
        "number": number - blocks * BLOCK,
        "topic": packets["topic"][rows],
        "sequence": packets["sequence"][rows],
        "age_us": np.clip(packets["age_us"][rows], 0, _MAX_AGE_US),
        "stream": packets.stream[rows],
        "first": first,
        "count": np.minimum(packets["last_index"][rows] - first + 1, _MAX_COUNT),
        "skipped": skipped * (kind != Kind.GAP),
        "start": packets["record_start"][rows],
        "end": packets["record_end"][rows],
        "size": packets["record_size"][rows],
        "kind": kind,
        "resent": packets["retransmission"][rows],
        "redundant": packets["redundant"][rows],
    }
    output.scatter(
        link_tables.SENT_CHUNKS, chunks, packets.connection[rows], packets["from_listener"][rows], blocks
    )


def _delays(packets: Packets, output: Collector) -> None:
    """Write the positions in each batch at which the time of publishing changes."""
    rows = np.flatnonzero(packets.on_topic & packets.has("delays_us"))
    counts, items = packets.lists("delays_us", rows)
    delay_us = items.to_numpy()
    batch, place = ragged(counts)
    moves = np.flatnonzero((place > 0) & (delay_us != np.roll(delay_us, 1)))
    rows = rows[batch[moves]]
    blocks, sequence = np.divmod(packets["sequence"][rows], BLOCK)
    delays = link_tables.DELAYS.of(len(rows), sequence=sequence, place=place[moves], delay_us=delay_us[moves])
    output.scatter(link_tables.DELAYS, delays, packets.connection[rows], packets.channel_id[rows], blocks)


def _in_index_blocks(packets: Packets, rows: Column) -> tuple[Column, Column, Column, Column]:
    first, last = packets["first_index"][rows], packets["last_index"][rows]
    chosen, *parts = cut_at_border(first, last, first // INDEX_BLOCK, last // INDEX_BLOCK, INDEX_BLOCK)
    return rows[chosen], parts[0], parts[1], parts[2]


def _streams(packets: Packets, output: Collector) -> None:
    """Write which blocks of which streams each channel carries, and who publishes those streams."""
    rows, blocks, first, last = _in_index_blocks(packets, packets.where(packets.stream != 0))
    connection, channel_id, stream = packets.connection[rows], packets.channel_id[rows], packets.stream[rows]
    codes, leaders = factorize(connection, channel_id, stream, blocks)
    first, last = _extremes(codes, leaders, first, last)
    first_ns, last_ns = _extremes(codes, leaders, packets["time_ns"][rows], packets["time_ns"][rows])
    carried = link_tables.CARRIED.of(
        len(leaders),
        channel_id=channel_id[leaders],
        stream=stream[leaders],
        block=blocks[leaders],
        first=first,
        last=last,
        first_ns=first_ns,
        last_ns=last_ns,
        is_provisional=packets.is_provisional[rows[leaders]],
    )
    connection, waits = connection[leaders], carried["is_provisional"]
    output.scatter(link_tables.CARRIED, carried[~waits], connection[~waits])
    output.scatter(
        link_tables.BOUND_MESSAGES, carried[waits], connection[waits], carried["channel_id"][waits]
    )

    rows = rows[(packets.has("publisher") & packets.has("stream"))[rows]]
    rows = rows[factorize(packets["stream"][rows])[1]]
    for _, its_stream, publisher in packets.objects(rows, "stream", "publisher"):
        output.write(message_tables.PUBLISHER_NAMES, (its_stream,), publisher)


def _bound_records(packets: Packets, output: Collector) -> None:
    """Tell each channel's bindings which of its blocks will need them."""
    if not len(rows := packets.where(packets.is_provisional)):
        return
    chosen, blocks = sequence_blocks(packets["sequence"][rows])
    leaders = factorize(packets.stream[rows[chosen]], blocks)[1]
    rows = rows[chosen[leaders]]
    bound = link_tables.BOUND_RECORDS.of(len(rows), provisional=packets.stream[rows], block=blocks[leaders])
    output.scatter(link_tables.BOUND_RECORDS, bound, packets.connection[rows], packets.channel_id[rows])


def _gaps(packets: Packets, output: Collector) -> None:
    """Write the messages that each GAP gives up. They will not come, even if the GAP itself is lost."""
    is_gap = packets.on_topic & (packets["kind"] == Kind.GAP) & packets["from_listener"]
    rows, blocks, first, last = _in_index_blocks(packets, np.flatnonzero(is_gap & packets.has("stream")))
    gaps = message_tables.GAPS.of(
        len(rows),
        channel=mix(packets.connection[rows], packets.channel_id[rows]),
        first=first,
        last=last,
        missed=packets["missed"][rows] * (first == packets["first_index"][rows]),
    )
    output.scatter(message_tables.GAPS, gaps, packets["stream"][rows], blocks)


def _gaps_with(index: int, packets: Packets, output: Collector) -> None:
    is_gap = (packets["kind"] == Kind.GAP) & packets["from_listener"] & packets.has("stream")
    rows = np.flatnonzero(is_gap & (packets["first_index"] <= index) & (index <= packets["last_index"]))
    described = packets.objects(rows, "stream", "time_ns", "frame", "reason")
    for (*values, reason), flow in zip(described, packets.flow[rows].tolist(), strict=True):
        output.write(
            results.MESSAGE_GAPS, (), results.MessageGap._make([*values, GAP_REASONS.get(reason), flow])
        )


def _credits(packets: Packets, output: Collector) -> None:
    """Note the CREDITs that clients give, and the ends of the channels that those are for."""
    rows = np.flatnonzero((packets["kind"] == Kind.CREDIT) & ~packets["from_listener"])
    credits = {
        "channel_id": packets.channel_id[rows] + 1,
        "limit": packets["credit_limit"][rows],
        "flow": packets.flow[rows],
        **{name: packets[name][rows] for name in ("time_ns", "frame")},
    }
    output.scatter(client_tables.CREDITS, credits, packets.connection[rows])
    rows = np.flatnonzero((packets["kind"] == Kind.END) & packets["from_listener"])
    for connection, topic in set(packets.objects(rows, "topic")):
        output.write(client_tables.ENDED_CHANNEL_IDS, (connection,), 2 * topic + 1)


def _cut_offs(packets: Packets, output: Collector) -> None:
    rows = np.flatnonzero((packets["reason"] == GapReason.CUT_OFF) & ~packets.has("stream"))
    for connection, channel_id in set(
        zip(packets.connection[rows].tolist(), packets.channel_id[rows].tolist(), strict=True)
    ):
        output.write(link_tables.CUT_OFF_CHANNEL_IDS, (connection,), channel_id)
