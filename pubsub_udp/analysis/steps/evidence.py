"""The first step: boils a batch of packets down to what the later steps need, and addresses it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pubsub_udp.analysis.decoding.schema import CLASSIC_DIALECT, WINDOWED_DIALECT
from pubsub_udp.analysis.decoding.windowed import MAX_NUMBER
from pubsub_udp.analysis.grouping import factorize, fingerprint, group_order, mix, signed
from pubsub_udp.analysis.parcels import Key, Outbox
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.tables import BLOCK, number_blocks
from pubsub_udp.capture.columns import Column, ragged
from pubsub_udp.wire.header import CONTROL_CHANNEL, UNNUMBERED, Kind

_MAX_AGE_US: Final = 1 << 50  # keeps nanoseconds within 64 bits


def gather_evidence(batch: pa.RecordBatch, outbox: Outbox) -> None:
    if (classic := _of_dialect(batch, CLASSIC_DIALECT)).num_rows:
        _classic_packets(classic, outbox)
    if (windowed := _of_dialect(batch, WINDOWED_DIALECT)).num_rows:
        packets = _Packets(windowed)
        for gather in (_addresses, _unnumbered, _names, _sightings, _acks, _publications, _pieces, _delays):
            gather(packets, outbox)


class _Packets:
    """Windowed packets as numpy columns, with 0 for null."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self._columns: dict[str, Column] = {}
        self.connection = _map_texts(batch["connection"], lambda text: signed(int(text, 16)))
        file, src, dst = (_map_texts(batch[name], fingerprint) for name in ("file", "src", "dst"))
        self.view = mix(file, src + dst)  # the sum is the same in both directions
        self.is_numbered = ~np.isin(self["kind"], list(UNNUMBERED))
        self.on_topic = self.has("record_size") & (self["topic"] != CONTROL_CHANNEL) & self.is_numbered

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            column = self.batch[name]
            filled = column.fill_null(pa.scalar(0).cast(column.type)) if column.null_count else column
            self._columns[name] = filled.to_numpy(zero_copy_only=False)
        return self._columns[name]

    def has(self, name: str) -> Column:
        present: Column = self.batch[name].is_valid().to_numpy(zero_copy_only=False)
        return present

    def lists(self, name: str, rows: Column) -> tuple[Column, pa.Array]:
        """How many items each of the rows has, and all those items."""
        lists = self.batch[name].take(rows)
        return lists.value_lengths().fill_null(0).to_numpy(), lists.flatten()

    def objects(self, rows: Column, *names: str) -> list[tuple[Any, ...]]:
        """The rows' connections, followed by the named columns."""
        columns = [self.batch[name].take(rows).to_pylist() for name in names]
        return list(zip(self.connection[rows].tolist(), *columns, strict=True))


def _of_dialect(batch: pa.RecordBatch, dialect: str) -> pa.RecordBatch:
    wanted = _map_texts(batch["dialect"], lambda text: text == dialect).astype(bool)
    return batch if wanted.all() else batch.filter(wanted) if wanted.any() else batch.slice(0, 0)


def _map_texts(column: pa.Array, convert: Callable[[str], int]) -> Column:
    encoded = pc.dictionary_encode(column)
    values = np.array([convert(text) for text in encoded.dictionary.to_pylist()], np.int64)
    converted: Column = values[encoded.indices.to_numpy()]
    return converted


def _classic_packets(batch: pa.RecordBatch, outbox: Outbox) -> None:
    flows = defaultdict(list)
    for values in zip(*(batch[name].to_pylist() for name in tables.ClassicPacket._fields), strict=True):
        packet = tables.ClassicPacket(*values)
        flows[min(packet.src, packet.dst), max(packet.src, packet.dst)].append(packet)
    for addresses, packets in flows.items():
        outbox.note(tables.CLASSIC_PACKETS, Key(*map(fingerprint, addresses)), *packets)


def _addresses(packets: _Packets, outbox: Outbox) -> None:
    codes, examples = factorize(packets.connection)
    earliest = packets["time_ns"][examples]
    np.minimum.at(earliest, codes, packets["time_ns"])
    rows = np.flatnonzero(packets["time_ns"] == earliest[codes])
    for connection, time_ns, from_listener, src, dst in set(
        packets.objects(rows, "time_ns", "from_listener", "src", "dst")
    ):
        client, listener = (dst, src) if from_listener else (src, dst)
        outbox.note(tables.ADDRESSES, Key(connection), tables.Addresses(time_ns, client, listener))


def _unnumbered(packets: _Packets, outbox: Outbox) -> None:
    rows = np.flatnonzero(~packets.is_numbered)
    for connection, *values in set(packets.objects(rows, *tables.Unnumbered._fields)):
        outbox.note(tables.UNNUMBERED_PACKETS, Key(connection), tables.Unnumbered(*values))


def _names(packets: _Packets, outbox: Outbox) -> None:
    rows = np.flatnonzero(packets.on_topic & (packets["kind"] == Kind.CREATION) & packets.has("name"))
    for connection, *values in set(packets.objects(rows, *tables.ChannelName._fields)):
        outbox.note(tables.CHANNEL_NAMES, Key(connection), tables.ChannelName(*values))


def _sightings(packets: _Packets, outbox: Outbox) -> None:
    tells_more = packets["retransmission"] | packets["hides_packets"]
    rows = np.flatnonzero(packets.is_numbered & (packets["starts_datagram"] | tells_more))
    chosen, blocks = number_blocks(packets["number"][rows])
    rows = rows[chosen]
    sightings = tables.SIGHTINGS.of(
        len(rows),
        number=packets["number"][rows] - blocks * BLOCK,
        view=packets.view[rows],
        offset=packets["offset"][rows],
        time_ns=packets["time_ns"][rows],
        resent=packets["retransmission"][rows],
        hides_packets=packets["hides_packets"][rows],
    )
    outbox.scatter(
        tables.SIGHTINGS, sightings, packets.connection[rows], packets["from_listener"][rows], blocks
    )


def _acks(packets: _Packets, outbox: Outbox) -> None:
    """An ACK is evidence about the opposite link."""
    largest, received = packets["ack_largest"], packets["ack_received"]
    rows = np.flatnonzero((received > 0) & (received <= largest) & (largest < MAX_NUMBER))
    chosen, blocks = number_blocks(largest[rows])
    rows = rows[chosen]
    key = (packets.connection[rows], ~packets["from_listener"][rows], blocks)
    number = largest[rows] - blocks * BLOCK
    acks = tables.ACKS.of(
        len(rows),
        number=number,
        view=packets.view[rows],
        prompt_ns=packets["time_ns"][rows] - packets["ack_held_us"][rows] * 1000,
        holes=largest[rows] - received[rows],
        duplicated=packets["ack_duplicated"][rows],
    )
    outbox.scatter(tables.ACKS, acks, *key)

    counts, items = packets.lists("ack_ranges", rows)
    arrived, missing = (items.field(name).to_numpy() for name in ("arrived", "missing"))
    ack, place = ragged(counts)
    depth = np.cumsum(arrived + missing) - arrived - missing
    end = number[ack] + 1 - (depth - depth[np.arange(len(ack)) - place])
    kept = np.flatnonzero(end > 0)
    start = (end - arrived)[kept]
    ranges = tables.ACK_RANGES.of(
        len(kept), floor=np.maximum(start - missing[kept], 0), start=np.maximum(start, 0), end=end[kept]
    )
    outbox.scatter(tables.ACK_RANGES, ranges, *(column[ack[kept]] for column in key))


def _publications(packets: _Packets, outbox: Outbox) -> None:
    """A stream's indices are consecutive, so its lowest and highest tell all that a publisher sent."""
    is_batch = packets.on_topic & (packets["kind"] == Kind.PUBLICATION) & packets.has("stream")
    rows = np.flatnonzero(is_batch & ~packets["from_listener"])
    order, bounds = group_order(packets.connection[rows], packets["topic"][rows], packets["stream"][rows])
    rows, starts = rows[order], np.array(bounds[:-1], np.int64)
    leaders = rows[starts]
    spans = tables.PUBLISHED_SPANS.of(
        len(leaders),
        topic=packets["topic"][leaders],
        stream=packets["stream"][leaders],
        first=np.minimum.reduceat(packets["first_index"][rows], starts),
        last=np.maximum.reduceat(packets["last_index"][rows], starts),
    )
    outbox.scatter(tables.PUBLISHED_SPANS, spans, packets.connection[leaders])


def _pieces(packets: _Packets, outbox: Outbox) -> None:
    """Parts of records on their way to a subscriber. Each goes with its datagram, to learn its fate."""
    rows = np.flatnonzero(packets.on_topic & packets["from_listener"])
    blocks, number = np.divmod(packets["number"][rows], BLOCK)
    first = packets["first_index"][rows]
    is_gap = packets["kind"][rows] == Kind.GAP
    pieces = tables.SENT_PIECES.of(
        len(rows),
        number=number,
        topic=packets["topic"][rows],
        sequence=packets["sequence"][rows],
        age_us=np.clip(packets["age_us"][rows], 0, _MAX_AGE_US),
        start=packets["record_start"][rows],
        end=packets["record_end"][rows],
        size=packets["record_size"][rows],
        stream=packets["stream"][rows],
        first=first,
        last=packets["last_index"][rows],
        skipped=np.where(is_gap, 0, np.clip(first - 1 - packets["previous_index"][rows], 0, first)),
        kind=packets["kind"][rows],
    )
    outbox.scatter(tables.SENT_PIECES, pieces, packets.connection[rows], np.ones(len(rows), bool), blocks)


def _delays(packets: _Packets, outbox: Outbox) -> None:
    """The places in a batch at which the time of publishing moves on."""
    rows = np.flatnonzero(packets.on_topic & packets["from_listener"] & packets.has("delays_us"))
    counts, items = packets.lists("delays_us", rows)
    delay_us = items.to_numpy()
    batch, place = ragged(counts)
    moves = np.flatnonzero((place > 0) & (delay_us != np.roll(delay_us, 1)))
    rows = rows[batch[moves]]
    blocks, sequence = np.divmod(packets["sequence"][rows], BLOCK)
    delays = tables.DELAYS.of(len(rows), sequence=sequence, place=place[moves], delay_us=delay_us[moves])
    outbox.scatter(tables.DELAYS, delays, packets.connection[rows], packets["topic"][rows], blocks)
