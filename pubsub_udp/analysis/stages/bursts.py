"""Finds runs of lost datagrams. A run is a burst by its length, and an outage by its duration."""

from typing import Any, Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.keys import NEVER, least
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.capture.columns import Column

_MIN_BURST: Final = 2
# An outage must reach all three limits. Anything less looks like recovery from a little random loss.
_MIN_OUTAGE_DATAGRAMS: Final = 3
_MIN_OUTAGE_NS: Final = 100_000_000
_MIN_OUTAGE_ROUND_TRIPS: Final = 8


class Disruptions(NamedTuple):
    loss_bursts: dict[str, Any] | None
    outages: dict[str, Any] | None
    examples: Column  # rows of LOST_RUNS: the longest outages


def write_lost_runs(block: NumberBlock, output: Collector) -> None:
    _write_bursts(block, output)
    unanswered = (
        np.flatnonzero((block.wants_ack | block.resent)[block.last_acked + 1 :]) + block.last_acked + 1
    )
    if len(unanswered) >= _MIN_OUTAGE_DATAGRAMS and unanswered[0] < BLOCK:
        first, last = unanswered[:1], unanswered[-1:]
        times = {"from_ns": block.time_ns[first], "until_ns": block.time_ns[last]}
        _write(block, first, last, output, unanswered=True, length=len(unanswered), **times)


def _write_bursts(block: NumberBlock, output: Collector) -> None:
    lost = np.concatenate([[False], block.lost, [False]])
    edges = np.flatnonzero(lost[1:] != lost[:-1])
    first, end = edges[::2], edges[1::2]
    wanted = ((end - first >= _MIN_BURST) | (first == 0) | (end == BLOCK)) & (first < BLOCK)
    if not wanted.any():
        return
    first, end = first[wanted], np.minimum(end[wanted], block.size - 1)
    # If the capture lacks a run's first datagram, the run began after the datagram before it. The link may
    # have been idle since then, so the run is also taken to be no older than the records that are resent once
    # the link is back.
    again = block.chunks[block.chunks["resent"]]
    born_ns = least(block.size + 1, again["number"], block.time_ns[again["number"]] - again["age_us"] * 1000)
    oldest_ns = born_ns[block.next_seen[end]]
    before_ns = np.maximum(
        block.known_ns[np.maximum(first - 1, 0)], np.where(oldest_ns == NEVER, 0, oldest_ns)
    )
    from_ns = np.where(block.seen[first], block.time_ns[first], before_ns)
    times = {"from_ns": from_ns, "until_ns": block.known_ns[end]}
    _write(block, first, end - 1, output, unanswered=False, length=end - first, **times)


def _write(block: NumberBlock, first: Column, last: Column, output: Collector, **columns: Any) -> None:
    runs = link_tables.LOST_RUNS.of(
        len(first),
        from_listener=block.from_listener,
        first=first + block.base,
        last=last + block.base,
        **block.places(np.minimum(block.next_seen[first], block.size - 1)),
        **columns,
    )
    output.write_array(link_tables.LOST_RUNS, (block.connection,), runs)


def find_disruptions(runs: Column, lowest: int, last_acked: int, round_trip_ns: int) -> Disruptions:
    """Return the bursts and outages of one link, which must have ACKs.

    ACKs may also report numbers under `lowest`. Those are from before the capture, and are left out."""
    lengths, outages = np.zeros(0, np.int64), runs[:0]
    if len(runs):
        bursts = _joined(runs[~runs["unanswered"] & (runs["first"] >= lowest)])
        lengths = bursts["length"][bursts["length"] >= _MIN_BURST]
        runs = np.append(bursts, _joined(runs[runs["unanswered"] & (runs["first"] > last_acked)]))
        shortest_ns = max(_MIN_OUTAGE_NS, _MIN_OUTAGE_ROUND_TRIPS * round_trip_ns)
        outages = runs[(runs["length"] >= _MIN_OUTAGE_DATAGRAMS) & (_durations(runs) >= shortest_ns)]
        outages = outages[np.argsort(-_durations(outages), kind="stable")]
    durations_ns = _durations(outages).tolist()
    return Disruptions(
        {"count": len(lengths), "longest": int(lengths.max(initial=0))},
        {
            "count": len(outages),
            "total_ms": sum(durations_ns) / 1e6,
            "longest_ms": max(durations_ns, default=0) / 1e6,
            "longest_at_ns": int(outages["from_ns"][0]) if len(outages) else None,
        },
        outages[outages["frame"] > 0][: link_tables.MAX_EXAMPLES],
    )


def _durations(runs: Column) -> Column:
    durations: Column = runs["until_ns"] - runs["from_ns"]
    return durations


def _joined(runs: Column) -> Column:
    """Join runs that touch or overlap, since both blocks report a run that crosses their border."""
    if len(runs) < 2:
        return runs
    runs = runs.take(np.argsort(runs["first"]))
    reach = np.maximum.accumulate(runs["last"])
    starts = np.flatnonzero(np.append(True, runs["first"][1:] > reach[:-1] + 1))
    joined = runs.take(starts)
    joined["length"] += np.maximum.reduceat(runs["last"], starts) - joined["last"]
    joined["until_ns"] = np.maximum.reduceat(runs["until_ns"], starts)
    return joined
