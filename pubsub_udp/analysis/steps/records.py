"""Replays one block of one channel as its subscriber did: reassembles records and hands them on in order."""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.grouping import groups
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.spans import merge_spans
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.tables import BLOCK, OVERLAP
from pubsub_udp.capture.columns import Column, ragged
from pubsub_udp.wire.header import MAX_RECORD, Kind

_NEVER: Final = np.iinfo(np.int64).max
_ALWAYS: Final = np.iinfo(np.int64).min
_RECORD_BITS: Final = (MAX_RECORD + 1).bit_length()


class _Records(NamedTuple):
    """A row for each record that the capture shows any part of, in order."""

    sequence: Column
    complete: Column
    latency_ns: Column  # of its first message, as the capture point sees it
    unread_before: Column  # records up to here whose messages the capture does not show


def replay_records(inbox: Inbox, outbox: Outbox) -> None:
    pieces = inbox.rows(tables.PIECES)
    if pieces["sequence"].max(initial=-1) < 0:
        return
    connection, topic, block = inbox.key
    pieces = pieces.take(np.argsort(pieces["sequence"], kind="stable"))
    records = _reassemble(pieces)
    outstanding = _first_outstanding(records)
    if outstanding < BLOCK:
        row = tables.OUTSTANDING.of(1, topic=topic, sequence=block * BLOCK + outstanding)
        outbox.send(tables.OUTSTANDING, Key(connection), row)

    heads = pieces[pieces["stream"] != 0]
    heads = heads[np.diff(heads["sequence"], prepend=-BLOCK) != 0]
    delays = inbox.rows(tables.DELAYS)
    last_complete = records.sequence[records.complete].max(initial=-BLOCK)
    for of_stream in groups(heads, "stream"):
        stream = _Stream(inbox.key, of_stream, records)
        sequence = of_stream["sequence"]
        stream.send_offered(sequence >= 0, outbox)
        in_order = (sequence >= 0) & (sequence < outstanding)
        stream.send_received(in_order, 0, delays, outbox)
        # These count only if the capture has holes, where the parts that seem outstanding may have gone.
        stream.send_received(~in_order & (sequence <= last_complete), outstanding, delays, outbox)


def _reassemble(pieces: Column) -> _Records:
    is_first = np.diff(pieces["sequence"], prepend=-BLOCK) != 0
    starts = np.flatnonzero(is_first)
    record = np.cumsum(is_first) - 1
    sequence = pieces["sequence"][starts].astype(np.int64)
    size = np.maximum.reduceat(pieces["size"], starts)
    complete, completed_ns = _completion(pieces, record, size)
    # A record waits for all before it on its channel.
    handed_on_ns = np.maximum.accumulate(np.where(complete, completed_ns, _ALWAYS))
    # Lost pieces may have been timed at an earlier capture point than the others.
    usable_born_ns = np.where(pieces["fate"] == tables.NOT_ARRIVED, _NEVER, pieces["born_ns"])
    born_ns = np.minimum.reduceat(usable_born_ns, starts)
    holds_no_messages = (pieces["kind"] != Kind.PUBLICATION) & (pieces["kind"] != Kind.GAP)
    is_read = np.logical_or.reduceat((pieces["stream"] != 0) | holds_no_messages, starts)
    unread_before = sequence + OVERLAP + 1 - np.cumsum(is_read)
    return _Records(sequence, complete, np.where(complete, handed_on_ns, born_ns) - born_ns, unread_before)


def _completion(pieces: Column, record: Column, size: Column) -> tuple[Column, Column]:
    """Whether all of each record arrived, and when the last part did.

    Pieces may overlap, so records are cut into segments at every piece's edge, and each segment is timed.
    """
    usable = np.flatnonzero(pieces["fate"] != tables.NOT_ARRIVED)
    base = record[usable] << _RECORD_BITS
    start = base + pieces["start"][usable]
    end = base + np.maximum(pieces["end"][usable], 1)  # an empty record has to arrive too
    edges = np.sort(np.concatenate([start, end]), kind="stable")
    edges = edges[np.diff(edges, prepend=-1) != 0]
    first_segment = np.searchsorted(edges, start)
    piece, place = ragged(np.searchsorted(edges, end) - first_segment)
    segment = first_segment[piece] + place
    time_ns = pieces["time_ns"][usable[piece]]
    certain = pieces["fate"][usable[piece]] == tables.ARRIVED

    arrived_ns = np.full(len(edges), _NEVER)
    np.minimum.at(arrived_ns, segment[certain], time_ns[certain])
    # Without an ACK's word, the copy that arrived is the one after which the sender stopped.
    last_sent_ns = np.full(len(edges), _ALWAYS)
    np.maximum.at(last_sent_ns, segment[~certain], time_ns[~certain])
    arrived_ns = np.where(arrived_ns != _NEVER, arrived_ns, last_sent_ns)

    covered = np.flatnonzero(arrived_ns != _ALWAYS)
    owner = edges[covered] >> _RECORD_BITS
    covered_bytes = np.bincount(owner, edges[covered + 1] - edges[covered], len(size))
    completed_ns = np.full(len(size), _ALWAYS)
    np.maximum.at(completed_ns, owner, arrived_ns[covered])
    return covered_bytes >= np.maximum(size, 1), completed_ns


def _first_outstanding(records: _Records) -> int:
    complete = records.sequence[records.complete & (records.sequence >= 0)]
    return int(np.count_nonzero(complete == np.arange(len(complete))))


class _Stream:
    """The batches and GAPs of one stream in the block."""

    def __init__(self, key: Key, heads: Column, records: _Records) -> None:
        self._connection, self._topic, self._block = key
        self._heads = heads
        self._stream = heads["stream"][0]
        rows = np.searchsorted(records.sequence, heads["sequence"])
        self._latency_ns = records.latency_ns[rows]
        self._is_timed = records.complete[rows] & (heads["sequence"] >= 0)
        # Where the capture missed records, the next batch's `previous` says which messages they held.
        follows_unread = np.diff(records.unread_before[rows], prepend=_NEVER) > 0
        self._unseen_first = np.roll(heads["last"], 1) + 1
        self._unseen_last = heads["first"] - heads["skipped"] - 1
        self._follows_unseen = follows_unread & (self._unseen_first <= self._unseen_last)

    def send_offered(self, chosen: Column, outbox: Outbox) -> None:
        self._send_spans(chosen, chosen, False, 0, outbox)

    def send_received(self, chosen: Column, mark: int, delays: Column, outbox: Outbox) -> None:
        if not chosen.any():
            return
        batches = chosen & (self._heads["kind"] == Kind.PUBLICATION)
        mark += self._block * BLOCK
        self._send_spans(batches, chosen, True, mark, outbox)
        timed = batches & self._is_timed
        ns, weight = _message_latencies(self._heads[timed], self._latency_ns[timed], delays)
        latencies = tables.CHANNEL_LATENCIES.of(
            len(ns), topic=self._topic, stream=self._stream, mark=mark, ns=ns, weight=weight
        )
        outbox.send(tables.CHANNEL_LATENCIES, Key(self._connection), latencies)

    def _send_spans(self, own: Column, unseen: Column, received: bool, mark: int, outbox: Outbox) -> None:
        unseen = unseen & self._follows_unseen
        first, last = merge_spans(
            np.concatenate([self._heads["first"][own], self._unseen_first[unseen]]),
            np.concatenate([self._heads["last"][own], self._unseen_last[unseen]]),
        )
        spans = tables.CHANNEL_SPANS.of(
            len(first),
            topic=self._topic,
            stream=self._stream,
            received=received,
            mark=mark,
            first=first,
            last=last,
        )
        outbox.send(tables.CHANNEL_SPANS, Key(self._connection), spans)


def _message_latencies(batches: Column, latency_ns: Column, delays: Column) -> Histogram:
    """A batch's later messages were published later, so they are younger by their delay."""
    count = batches["last"] - batches["first"] + 1
    if not len(delays):
        return Histogram.of(latency_ns, count)
    delays = delays[np.isin(delays["sequence"], batches["sequence"])]
    batch = np.concatenate([np.arange(len(count)), np.searchsorted(batches["sequence"], delays["sequence"])])
    place = np.concatenate([np.zeros(len(count), np.int64), delays["place"]])
    delay_us = np.concatenate([np.zeros(len(count), np.int64), delays["delay_us"]])
    order = np.lexsort((place, batch))
    batch, place, delay_us = batch[order], place[order], delay_us[order]
    until = np.where(np.diff(batch, append=-1) == 0, np.roll(place, -1), count[batch])
    runs = until > place  # a retransmission repeats its delays, which gives empty runs
    return Histogram.of((latency_ns[batch] - delay_us * 1000)[runs], (until - place)[runs])
