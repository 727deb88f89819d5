"""Replays one block of one channel, and tells each stream what became of its messages there."""

from typing import Any, Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group, Key
from pubsub_udp.analysis.keys import mix, run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.spans import cut_at_border
from pubsub_udp.analysis.stages import link_tables, message_tables
from pubsub_udp.analysis.stages.bindings import resolved
from pubsub_udp.analysis.stages.blocks import INDEX_BLOCK, OVERLAP
from pubsub_udp.analysis.stages.credit import write_pauses
from pubsub_udp.analysis.stages.reassembly import Records
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind

# Only the delays in a batch's first datagram are read. The smallest datagram holds this many, beside the
# longest publisher name.
_DELAYS_ALWAYS_READ: Final = 40


class _Heads(NamedTuple):
    """Holds the records that show which messages they hold: batches and GAPs."""

    record: Column
    stream: Column
    first: Column
    last: Column
    skipped: Column

    def take(self, rows: Column) -> "_Heads":
        return _Heads(*(column[rows] for column in self))


def replay_records(group: Group, output: Collector) -> None:
    chunks = group.columns(link_tables.CHUNKS)
    if chunks["sequence"].max(initial=-1) < 0:
        return
    connection, channel_id, _ = group.key
    topic, from_listener = divmod(channel_id, 2)
    link = connection, from_listener
    if topic == CONTROL_CHANNEL and not chunks["resent"].any():
        return
    chunks = chunks.sorted_by("sequence", "number", "start")
    records = Records(chunks)
    if len(resent := group.array(link_tables.RESENT_DATAGRAMS)):
        _write_needless(chunks.take(records.needless_chunks()), resent, link, output)
    if topic != CONTROL_CHANNEL:
        _write_goodput(records, group, link, output)
        channel = _Channel(group, chunks, records)
        channel.write_batches(output)
        if from_listener:
            channel.write_unseen(output)
            write_pauses(records, connection, channel_id, output)


def _write_needless(chunks: Rows, resent: Column, link: Key, output: Collector) -> None:
    if len(numbers := chunks["number"][chunks["sequence"] >= 0]):
        order = np.argsort(resent["number"])
        output.write_array(
            link_tables.NEEDLESS_CHUNKS,
            link,
            resent[order[np.searchsorted(resent["number"][order], numbers)]],
        )


def _write_goodput(records: Records, group: Group, link: Key, output: Collector) -> None:
    rows = np.flatnonzero(records.complete & (records.kind == Kind.PUBLICATION) & (records.sequence >= 0))
    size = records.size[rows].astype(np.int64)
    output.write(link_tables.RECEIVED_BYTES, link, int(size.sum()))
    if group.timeline.interval_ns:
        start_ns = group.timeline.interval_starts(records.handed_on_ns[rows])
        starts = np.flatnonzero(run_starts(start_ns))
        output.add(
            message_tables.GOODPUT, len(starts), start_ns=start_ns[starts], size=np.add.reduceat(size, starts)
        )


class _Channel:
    def __init__(self, group: Group, chunks: Rows, records: Records) -> None:
        connection, channel_id, block = group.key
        self._id = mix(np.array([connection]), np.array([channel_id]))[0]
        self._first_sequence = -OVERLAP if block else 0
        self._records = records
        self._delays = group.array(link_tables.DELAYS)
        rows = np.flatnonzero(chunks["stream"] != 0)
        rows = rows[run_starts(records.of_chunk[rows])]
        first = chunks["first"][rows]
        last = first + chunks["count"][rows] - 1
        bound = group.array(link_tables.RESOLVED_STREAMS)
        stream = resolved(chunks["stream"][rows], bound)
        self._heads = _Heads(records.of_chunk[rows], stream, first, last, chunks["skipped"][rows])
        # Under two ids, one stream's batches would seem to leave holes for each other.
        self._may_have_aliases = (bound["provisional"] == bound["stream"]).any() and (
            stream != stream[:1]
        ).any()
        self._is_batch = (records.kind == Kind.PUBLICATION) & (records.sequence >= 0)
        self._state = self._states()

    def _states(self) -> Column:
        """Return each record's state. A record that never arrived holds back all after it."""
        records = self._records
        in_place = records.sequence == np.arange(len(records.sequence)) + self._first_sequence
        state = np.full(len(in_place), message_tables.OUTSTANDING, np.int8)
        state[: np.flatnonzero(records.complete).max(initial=-1) + 1] = message_tables.BEHIND_HOLE
        state[np.logical_and.accumulate(in_place & records.complete)] = message_tables.HANDED_ON
        return state

    def write_batches(self, output: Collector) -> None:
        records = self._records
        batches = self._heads.take(np.flatnonzero(self._is_batch[self._heads.record]))
        heads, delay_ns = self._by_time_of_publishing(batches)
        batch = batches if heads is batches else batches.take(np.searchsorted(batches.record, heads.record))
        is_long = batch.last - batch.first >= _DELAYS_ALWAYS_READ
        age_ns = records.age_ns[heads.record]
        columns = {
            "age_ns": np.where(age_ns < 0, message_tables.UNKNOWN, np.maximum(age_ns - delay_ns, 0)),
            "resend_ns": records.resend_ns[heads.record],
            "delay_ns": records.delay_ns[heads.record],
            "crossing_ns": records.crossing_ns[heads.record],
            "uncertainty_ns": records.uncertainty_ns[heads.record],
            "time_ns": records.handed_on_ns[heads.record],
            "state": self._state[heads.record],
            "hides_delays": is_long & (heads.last == batch.last) & (heads.first > batch.first),
            "resent": records.resent[heads.record],
            "saw_departure": records.saw_departure[heads.record],
        }
        self._write(heads, heads.first // INDEX_BLOCK, heads.last // INDEX_BLOCK, columns, output)

    def _by_time_of_publishing(self, heads: _Heads) -> tuple[_Heads, Column | int]:
        """Cut batches into runs of messages that were published together, and return each run's delay too."""
        if not len(self._delays):
            return heads, 0
        sequence = self._records.sequence[heads.record]
        delays = self._delays[np.isin(self._delays["sequence"], sequence)]
        nothing = np.zeros(len(sequence), np.int64)
        batch = np.concatenate([np.arange(len(sequence)), np.searchsorted(sequence, delays["sequence"])])
        place, delay_us = (np.concatenate([nothing, delays[name]]) for name in ("place", "delay_us"))
        order = np.lexsort((place, batch))
        batch, runs = batch[order], heads.take(batch[order])
        first = runs.first + place[order]
        last = np.where(np.roll(run_starts(batch), -1), runs.last, np.roll(first, -1) - 1)
        kept = np.flatnonzero(first <= last)  # a retransmission repeats its delays, which gives empty runs
        return runs._replace(first=first, last=last).take(kept), delay_us[order[kept]] * 1000

    def write_unseen(self, output: Collector) -> None:
        """Write the messages of records that the capture missed.

        The next batch's `previous` says which they were."""
        records = self._records
        is_read = (records.kind != Kind.PUBLICATION) & (records.kind != Kind.GAP)
        is_read[self._heads.record] = True
        unread_before = records.sequence - np.cumsum(is_read)
        if unread_before[0] == unread_before[-1] or self._may_have_aliases:
            return
        heads = self._heads.take(np.argsort(self._heads.stream, kind="stable"))
        before, after = (
            heads.take(np.arange(len(heads.record) - 1)),
            heads.take(np.arange(1, len(heads.record))),
        )
        last = after.first - after.skipped - 1
        # Of a filtered stream, only the message that `previous` names is sure to have been sent.
        is_filtered = np.isin(
            after.stream, heads.stream[(heads.skipped > 0) & (heads.skipped < heads.first - 1)]
        )
        rows = np.flatnonzero(
            (before.stream == after.stream)
            & (unread_before[after.record] > unread_before[before.record])
            & (before.last < last)
            & (records.sequence[after.record] >= 0)
        )
        unseen = after._replace(first=np.where(is_filtered, last, before.last + 1), last=last).take(rows)
        nothing = np.zeros(len(rows), np.int64)
        columns = {
            "age_ns": nothing + message_tables.UNKNOWN,
            "resend_ns": nothing,
            "delay_ns": records.delay_ns[unseen.record],
            "crossing_ns": nothing,
            "uncertainty_ns": nothing,
            "time_ns": records.handed_on_ns[unseen.record],
            "state": self._state[unseen.record],
            "hides_delays": nothing,
            "resent": nothing,
            "saw_departure": nothing,
        }
        # Only the neighbours' blocks are sure to have been told of this channel.
        blocks = before.last[rows] // INDEX_BLOCK, after.first[rows] // INDEX_BLOCK
        self._write(unseen, *blocks, columns, output)

    def _write(
        self, spans: _Heads, low: Column, high: Column, columns: dict[str, Any], output: Collector
    ) -> None:
        chosen, blocks, first, last = cut_at_border(spans.first, spans.last, low, high, INDEX_BLOCK)
        columns = {name: column[chosen] for name, column in columns.items()}
        columns |= {"channel": np.full(len(chosen), self._id), "first": first, "last": last}
        columns["follows"] = spans.skipped[chosen] == 0
        output.scatter(message_tables.TRANSFERS, columns, spans.stream[chosen], blocks)
