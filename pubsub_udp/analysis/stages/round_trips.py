"""Measures round trips.

A capture point cuts a round trip into two *half-RTTs*: to the listener and back, and to the client and
back."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import NEVER, groups
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.analysis.stages.link_tables import Jitter
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.capture.columns import Column

_WITHIN_A_HOST_NS: Final = 300_000


class RoundTrips(NamedTuple):
    samples: Histogram
    jitter_ms: float | None


def write_half_rtts(block: NumberBlock, output: Collector) -> None:
    """Write the times from the capture point to the receiver and back, and their jitter."""
    for (flow, start, *_), half_rtt_ns in zip(block.flows, block.half_rtts_ns, strict=True):
        own_ns = half_rtt_ns[: max(BLOCK - start, 0)]
        if len(samples := own_ns.compress(own_ns != NEVER)):
            ns, weight = Histogram.of(samples)
            from_listener, key = block.from_listener, (block.connection,)
            halves = link_tables.HALF_RTTS.of(
                len(ns), flow=flow, from_listener=from_listener, ns=ns, weight=weight
            )
            output.write_array(link_tables.HALF_RTTS, key, halves)
            output.write(link_tables.JITTERS, key, jitter_of(samples, flow, from_listener))


def jitter_of(samples_ns: Column, flow: int, from_listener: bool) -> Jitter:
    changes = np.abs(samples_ns[1:] - samples_ns[:-1])
    return Jitter(flow, from_listener, int(changes.sum()), len(changes))


def downstream_shares(halves: Column) -> dict[bool, float]:
    """Return the share of the path beyond the last capture point, by from_listener. It is 0 at the end."""
    shares = {False: 1.0, True: 1.0}
    for of_flow in groups(halves, "flow"):
        sides = [of_flow[of_flow["from_listener"] == side] for side in shares]
        if all(map(len, sides)):
            medians = [Histogram.from_rows(side).median() for side in sides]
            medians = [ns * (ns > min(_WITHIN_A_HOST_NS, max(medians) / 4)) for ns in medians]
            shares = {side: min(shares[side], medians[side] / max(sum(medians), 1)) for side in shares}
    return shares


def join_halves(halves: Column, jitters: Sequence[Jitter]) -> RoundTrips:
    """Return whole round trips: in each flow, add the shorter half's median to each sample of the longer.

    The halves are sampled at different moments and cannot be paired. At either end of the path the shorter
    one is next to nothing, which makes this exact."""
    joined, longer_halves = [], set()
    for of_flow in groups(halves, "flow"):
        from_listener = of_flow["from_listener"]
        if from_listener.any() and not from_listener.all():
            ns, weight = of_flow["ns"], of_flow["weight"]
            sides = [Histogram(ns[side], weight[side]) for side in (~from_listener, from_listener)]
            medians = [side.median() for side in sides]
            longer = medians[1] > medians[0]
            joined.append(sides[longer].shifted(medians[not longer]))
            longer_halves.add((int(of_flow["flow"][0]), longer))
    chosen = [jitter for jitter in jitters if (jitter.flow, jitter.from_listener) in longer_halves]
    changes = sum(jitter.changes for jitter in chosen)
    jitter_ms = sum(jitter.total_ns for jitter in chosen) // changes / 1e6 if changes else None
    return RoundTrips(Histogram.merged(joined), jitter_ms)
