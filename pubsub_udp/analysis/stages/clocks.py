"""Compares the clocks of capture files that hold the same datagrams.

Between two files a datagram seems to take its real delay plus the offset one way, and minus the offset the
other way. `clock_offset.py` finds the offset and its drift from the fastest of each direction.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.clock_offset import ClockOffset, Delays
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.file_clocks import ClockRelation, RelatedClocks
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import NEVER, groups
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.analysis.stages.link_tables import ADDRESS_BITS, Comparison
from pubsub_udp.analysis.stages.number_block import CaptureTimes, NumberBlock, overlaps

# Two files at least this share as far apart as the farthest pair count as the same two capture points.
_SAME_DISTANCE: Final = 0.75
_FASTEST_DRIFT: Final = 0.1  # A wall clock may drift this fast while a time service corrects it.
_STRETCHES: Final = 64  # A block, and then a connection, keeps at most this many of its lowest delays.


class Path(NamedTuple):
    """Describes the part of a connection between two capture points."""

    comparisons: tuple[Comparison, Comparison]
    uncertainty_ns: int
    distance_ns: int
    delays: tuple[Histogram, Histogram]  # by from_listener


def write_crossings(block: NumberBlock, output: Collector) -> None:
    by_file = defaultdict(list)
    for flow in block.flows:
        by_file[flow.id >> ADDRESS_BITS].append(flow)
    files = (_joined(file, flows) for file, flows in by_file.items())
    for (one, *_), (other, *_), start, one_ns, other_ns in overlaps(files):
        both = np.flatnonzero(((one_ns != NEVER) & (other_ns != NEVER))[: max(BLOCK - start, 0)])
        if len(both) and not _are_rotations(by_file[one], by_file[other]):
            time_ns, key = one_ns[both], (block.connection,)
            crossings_ns = other_ns[both] - time_ns
            names = {"one": one, "other": other, "from_listener": block.from_listener}
            ns, weight = Histogram.around_median(crossings_ns)
            output.write_array(
                link_tables.CROSSINGS, key, link_tables.CROSSINGS.of(len(ns), ns=ns, weight=weight, **names)
            )
            for sign in (1, -1):  # which of the files is nearer to the sender is not known yet
                at_ns, ns = Delays(time_ns, sign * crossings_ns).lowest(_STRETCHES)
                extremes = link_tables.EXTREME_CROSSINGS.of(len(ns), time_ns=at_ns, ns=sign * ns, **names)
                output.write_array(link_tables.EXTREME_CROSSINGS, key, extremes)


def _joined(file: int, flows: Sequence[CaptureTimes]) -> CaptureTimes:
    """Return when each number first passed in a file that may show it under several pairs of addresses."""
    start = min(flow.start for flow in flows)
    time_ns = np.full(max(flow.numbers.stop for flow in flows) - start, NEVER)
    for flow in flows:
        own_ns = time_ns[flow.start - start :][: len(flow.time_ns)]
        np.minimum(own_ns, flow.time_ns, out=own_ns)
    return CaptureTimes(file, start, time_ns, time_ns[:0])


def _are_rotations(ones: Sequence[CaptureTimes], others: Sequence[CaptureTimes]) -> bool:
    """Return whether two files are parts of one rotated capture: they share addresses, but no datagram."""
    twins = [pair for pair in product(ones, others) if not (pair[0].id - pair[1].id) % (1 << ADDRESS_BITS)]
    shared = (((a != NEVER) & (b != NEVER)).any() for pair in twins for *_, a, b in overlaps(pair))
    return bool(twins) and not any(shared)


def measure_paths(group: Group, files: Mapping[int, str]) -> list[Path]:
    """Return the path between each two files that show both directions. `files` gives each flow's file."""
    names = {flow >> ADDRESS_BITS: file for flow, file in files.items()}
    extremes = np.sort(group.array(link_tables.EXTREME_CROSSINGS), order="time_ns")
    paths = []
    for rows in groups(group.array(link_tables.CROSSINGS), "one", "other"):
        sides = [Histogram.from_rows(rows[rows["from_listener"] == side]) for side in (False, True)]
        if not all(len(side.ns) for side in sides):
            continue
        one, other = int(rows["one"][0]), int(rows["other"][0])
        own = extremes[(extremes["one"] == one) & (extremes["other"] == other)]
        # The datagrams that seem slower go from `one` to the `other`.
        forward = sides[1].median() > sides[0].median()
        there, back = (
            Delays(chosen["time_ns"], sign * chosen["ns"]).lowest(_STRETCHES)
            for sign, chosen in (
                (1, own[own["from_listener"] == forward]),
                (-1, own[own["from_listener"] != forward]),
            )
        )
        offset_ns = int(there.ns.min() - back.ns.min()) // 2
        up, down = (
            Histogram(np.maximum((ns - offset_ns) * (1 if side == forward else -1), 0), weight)
            for side, (ns, weight) in enumerate(sides)
        )
        comparisons = (
            Comparison(names[one], names[other], *(tuple(column.tolist()) for column in there)),
            Comparison(names[other], names[one], *(tuple(column.tolist()) for column in back)),
        )
        uncertainty_ns = abs(int(there.ns.min() + back.ns.min())) // 2
        paths.append(
            Path(comparisons, uncertainty_ns, abs(sides[1].median() - sides[0].median()), (up, down))
        )
    return paths


def one_way_delays(paths: list[Path], from_listener: bool) -> Histogram:
    """Return the delays between the capture points that are farthest apart."""
    least_ns = max(1, _SAME_DISTANCE * max((path.distance_ns for path in paths), default=0))
    return Histogram.merged(path.delays[from_listener] for path in paths if path.distance_ns >= least_ns)


def compare_clocks(group: Group, output: Collector) -> None:
    """Fit the offset between two files over all their connections, so that short ones show a drift too."""
    comparisons = sorted(group.rows(link_tables.COMPARISONS))
    one, other = comparisons[0][:2]
    there, back = (
        Delays(*np.concatenate([np.array(each[2:]) for each in comparisons if each.one == file], axis=1))
        for file in (one, other)
    )
    fit = ClockOffset(there, back, _FASTEST_DRIFT)
    relation = ClockRelation(fit.uncertainty_ns, fit.start_offset_ns, fit.drift, fit.start_ns)
    output.write(results.CLOCK_RELATIONS, (), RelatedClocks(one, other, relation))
