"""Sums up one block of one link in short bins of time, which the diagnosis and the plots work on."""

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.keys import ALWAYS, NEVER, run_starts
from pubsub_udp.analysis.stages import client_tables, link_tables
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.analysis.stages.transit import Transit
from pubsub_udp.analysis.stamps import TICK_NS, wrapped
from pubsub_udp.capture.columns import Column


def write_link_bins(block: NumberBlock, transit: Transit, for_plots: bool, output: Collector) -> None:
    if not block.seen[:BLOCK].any():
        return
    end = int(block.next_seen[BLOCK]) if block.seen[BLOCK:].any() else min(BLOCK, block.size)
    own = slice(block.lowest, end)
    time_ns = _times(block)[own]
    bounds = np.append(np.flatnonzero(run_starts(time_ns // client_tables.BIN_NS)), len(time_ns))

    def find(is_chosen: Column) -> tuple[Column, Column, Column]:
        """Return how many are chosen in each bin, and the places of its first and its last."""
        places = np.flatnonzero(is_chosen[own])
        edges = np.searchsorted(places, bounds)
        places = np.append(places, 0)
        return np.diff(edges), places[edges[:-1]], places[edges[1:] - 1]

    def times(name: str, count: Column, first: Column, last: Column) -> dict[str, Column]:
        return {
            f"first_{name}_ns": np.where(count > 0, time_ns[first], NEVER),
            f"last_{name}_ns": np.where(count > 0, time_ns[last], ALWAYS),
        }

    def frames(places: Column) -> dict[str, Column]:
        """Return the frames of these datagrams. For one that the capture lacks, the next one stands in."""
        return block.places(np.minimum(block.next_seen[places + own.start], block.size - 1))

    seen, failed = find(block.seen), find(block.lost | (block.wants_ack & ~block.arrived))
    is_timed = (block.seen & block.arrived & (transit.delay_ns != NEVER))[own]
    starts, first_seen = bounds[:-1], frames(bounds[:-1])
    columns = {
        "from_listener": np.full(len(starts), block.from_listener),
        "first_ns": time_ns[starts],
        "last_ns": time_ns[bounds[1:] - 1],
        "sent": np.diff(bounds),
        "seen": seen[0],
        "size": np.add.reduceat(block.datagram_sizes()[own], starts) if for_plots else np.zeros_like(starts),
        "lost": find(block.lost)[0],
        "failures": failed[0],
        "resent": find(block.resent)[0],
        "flow": first_seen["flow"],
        "frame": first_seen["frame"],
        "last_frame": _in_file(first_seen, frames(seen[2])),
        "failure_frame": _in_file(first_seen, frames(failed[1])) * (failed[0] > 0),
        **times("seen", *seen),
        **times("arrival", *find(block.arrived)),
        **times("failure", *failed),
        **times("arrived_ask", *find(block.wants_ack & block.arrived)),
        **_by_stamps(block, starts + own.start),
        "least_delay_ns": np.minimum.reduceat(np.where(is_timed, transit.delay_ns[own], NEVER), starts),
        "most_delay_ns": np.maximum.reduceat(np.where(is_timed, transit.delay_ns[own], ALWAYS), starts),
    }
    output.write_array(client_tables.LINK_BINS, (block.connection,), columns)


def _times(block: NumberBlock) -> Column:
    if block.seen[block.lowest :].all():
        return block.time_ns
    seen, unseen = np.flatnonzero(block.seen), np.flatnonzero(~block.seen)
    time_ns, start_ns = block.time_ns.copy(), block.time_ns[seen[0]]
    time_ns[unseen] = np.interp(unseen, seen, time_ns[seen] - start_ns).astype(np.int64) + start_ns
    return time_ns


def _by_stamps(block: NumberBlock, numbers: Column) -> dict[str, Column]:
    """Return `held_ns` and `idle_ns`, by comparing each of these datagrams with the one before it."""
    before = np.maximum(numbers - 1, 0)
    is_known = np.minimum(block.stamps[numbers], block.stamps[before]) != link_tables.NO_STAMP
    elapsed_ns = block.time_ns[numbers] - block.time_ns[before]
    held_ns = wrapped(elapsed_ns - (block.stamps[numbers] - block.stamps[before]) * TICK_NS)
    found = {"held_ns": held_ns, "idle_ns": elapsed_ns - held_ns}
    return {name: np.where(is_known & (ns > client_tables.BIN_NS), ns, 0) for name, ns in found.items()}


def _in_file(first: dict[str, Column], other: dict[str, Column]) -> Column:
    """Return the frames of `other`. A bin names one file, so its first frame stands in for one in another."""
    return np.where(other["flow"] == first["flow"], other["frame"], first["frame"])
