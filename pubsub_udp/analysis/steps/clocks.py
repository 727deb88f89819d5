"""Compares the clocks of capture files that hold the same datagrams.

Between two files a datagram seems to take its real delay plus the offset one way, and minus the offset the
other way. `clock_offset.py` finds the offset and its drift from the fastest of each direction.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.clock_offset import ClockOffset, Delays
from pubsub_udp.analysis.grouping import NEVER, groups
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import link_tables
from pubsub_udp.analysis.steps.blocks import BLOCK
from pubsub_udp.analysis.steps.link_tables import ADDRESS_BITS, Comparison
from pubsub_udp.analysis.steps.number_block import NumberBlock
from pubsub_udp.capture.columns import Column

_SAME_DISTANCE: Final = 0.75  # files at least this far apart, of the farthest, are rotations of those two
_FASTEST_DRIFT: Final = 0.1  # of a wall clock, while a time service corrects it
_STRETCHES: Final = 64  # of a block, and of a connection


class Path(NamedTuple):
    """The part of a connection between two capture points."""

    comparisons: tuple[Comparison, Comparison]
    uncertainty_ns: int
    distance_ns: int
    delays: tuple[Histogram, Histogram]  # by from_listener


def send_crossings(block: NumberBlock, outbox: Outbox) -> None:
    by_file: dict[int, Column] = {}
    for view, passed_ns in block.passed_ns.items():
        file = view >> ADDRESS_BITS
        by_file[file] = np.minimum(by_file[file], passed_ns) if file in by_file else passed_ns
    for one, other in combinations(sorted(by_file), 2):
        both = np.flatnonzero(((by_file[one] != NEVER) & (by_file[other] != NEVER))[:BLOCK])
        if len(both) and not _are_rotations(block, one, other):
            time_ns, key = by_file[one][both], Key(block.connection)
            crossings_ns = by_file[other][both] - time_ns
            names = {"one": one, "other": other, "from_listener": block.from_listener}
            ns, weight = Histogram.around_median(crossings_ns)
            outbox.send(
                link_tables.CROSSINGS, key, link_tables.CROSSINGS.of(len(ns), ns=ns, weight=weight, **names)
            )
            for sign in (1, -1):  # which of the files is nearer to the sender is not known yet
                at_ns, ns = Delays(time_ns, sign * crossings_ns).lowest(_STRETCHES)
                extremes = link_tables.EXTREME_CROSSINGS.of(len(ns), time_ns=at_ns, ns=sign * ns, **names)
                outbox.send(link_tables.EXTREME_CROSSINGS, key, extremes)


def _are_rotations(block: NumberBlock, one: int, other: int) -> bool:
    """Both files show the same addresses, but never the same datagram with them."""
    twins = [
        (passed_ns, block.passed_ns[twin])
        for view, passed_ns in block.passed_ns.items()
        if view >> ADDRESS_BITS == one and (twin := view + (other - one << ADDRESS_BITS)) in block.passed_ns
    ]
    return bool(twins) and not any(((a != NEVER) & (b != NEVER)).any() for a, b in twins)


def measure_paths(inbox: Inbox, files: Mapping[int, str]) -> list[Path]:
    """`files` gives each view's path."""
    names = {view >> ADDRESS_BITS: file for view, file in files.items()}
    extremes = np.sort(inbox.rows(link_tables.EXTREME_CROSSINGS), order="time_ns")
    paths = []
    for rows in groups(inbox.rows(link_tables.CROSSINGS), "one", "other"):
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
        comparisons = Comparison(names[one], names[other], there), Comparison(names[other], names[one], back)
        uncertainty_ns = abs(int(there.ns.min() + back.ns.min())) // 2
        paths.append(
            Path(comparisons, uncertainty_ns, abs(sides[1].median() - sides[0].median()), (up, down))
        )
    return paths


def one_way_delays(paths: list[Path], from_listener: bool) -> Histogram:
    """Between the capture points that are farthest apart."""
    least_ns = max(1, _SAME_DISTANCE * max((path.distance_ns for path in paths), default=0))
    return Histogram.merged(path.delays[from_listener] for path in paths if path.distance_ns >= least_ns)


class _Tie(NamedTuple):
    """How far one clock is ahead of another at a time, and how fast that grows."""

    uncertainty_ns: int = 0
    offset_ns: int = 0
    drift: float = 0.0
    time_ns: int = 0

    def reversed(self) -> "_Tie":
        return self._replace(offset_ns=-self.offset_ns, drift=-self.drift)

    def followed_by(self, other: "_Tie") -> "_Tie":
        offset_ns = self.offset_ns + round(self.drift * (other.time_ns - self.time_ns)) + other.offset_ns
        return _Tie(
            self.uncertainty_ns + other.uncertainty_ns, offset_ns, self.drift + other.drift, other.time_ns
        )


def _ties(comparisons: list[Comparison]) -> dict[str, dict[str, _Tie]]:
    """All connections between two files count together, so that short ones show a drift too."""
    ways = defaultdict(list)
    for one, other, delays in comparisons:
        ways[one, other].append(delays)
    ties: dict[str, dict[str, _Tie]] = defaultdict(dict)
    for one, other in (pair for pair in ways if pair[0] < pair[1]):
        there, back = (Delays(*np.concatenate(ways[way], axis=1)) for way in ((one, other), (other, one)))
        fit = ClockOffset(there, back, _FASTEST_DRIFT)
        tie = _Tie(fit.uncertainty_ns, fit.start_offset_ns, fit.drift, fit.start_ns)
        ties[one][other], ties[other][one] = tie, tie.reversed()
    return ties


def relate_clocks(inbox: Inbox, outbox: Outbox) -> None:
    """Of the files that are tied together, the first by name is the reference. The surest ties are used."""
    ties = _ties(inbox.notes(link_tables.COMPARISONS))
    settled: set[str] = set()
    for reference in sorted(ties):
        reached = {} if reference in settled else {reference: _Tie()}
        while reached:
            file = min(reached, key=lambda name: (reached[name], name))
            tie = reached.pop(file)
            settled.add(file)
            if file != reference:
                clock = {
                    "file": file,
                    "reference": reference,
                    "offset_ms": tie.offset_ns / 1e6,
                    "uncertainty_ms": tie.uncertainty_ns / 1e6,
                    "drift_ppm": tie.drift * 1e6 + 0.0,
                    "time_ns": tie.time_ns,
                }
                outbox.note(results.CLOCKS, inbox.key, clock)
            for other, further in ties[file].items():
                if other not in settled:
                    estimate = tie.followed_by(further)
                    reached[other] = min(estimate, reached.get(other, estimate))
