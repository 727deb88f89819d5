"""Compares the clocks of capture files that hold the same datagrams.

Between two files a datagram seems to take its real delay plus the offset one way, and minus the offset the
other way. The fastest of each direction are taken to be equally fast, as in NTP. However unequal they are,
the error is at most half their sum.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.grouping import NEVER, groups
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import link_tables
from pubsub_udp.analysis.steps.blocks import BLOCK
from pubsub_udp.analysis.steps.link_tables import ADDRESS_BITS, Comparison
from pubsub_udp.analysis.steps.number_block import NumberBlock
from pubsub_udp.capture.columns import Column

_SAME_DISTANCE: Final = 0.75  # files at least this far apart, of the farthest, are rotations of those two


class Path(NamedTuple):
    """The part of a connection between two capture points."""

    comparison: Comparison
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
            ns, weight = Histogram.around_median(by_file[other][both] - by_file[one][both])
            rows = link_tables.CROSSINGS.of(
                len(ns), one=one, other=other, from_listener=block.from_listener, ns=ns, weight=weight
            )
            outbox.send(link_tables.CROSSINGS, Key(block.connection), rows)


def _are_rotations(block: NumberBlock, one: int, other: int) -> bool:
    """Both files show the same addresses, but never the same datagram with them."""
    twins = [
        (passed_ns, block.passed_ns[twin])
        for view, passed_ns in block.passed_ns.items()
        if view >> ADDRESS_BITS == one and (twin := view + (other - one << ADDRESS_BITS)) in block.passed_ns
    ]
    return bool(twins) and not any(((a != NEVER) & (b != NEVER)).any() for a, b in twins)


def measure_paths(crossings: Column, files: Mapping[int, str]) -> list[Path]:
    """`files` gives each view's path."""
    names = {view >> ADDRESS_BITS: file for view, file in files.items()}
    paths = []
    for rows in groups(crossings, "one", "other"):
        up, down = (Histogram.from_rows(rows[rows["from_listener"] == side]) for side in (False, True))
        if len(up.ns) and len(down.ns):
            one, other = names[int(rows["one"][0])], names[int(rows["other"][0])]
            if up.median() < down.median():  # so `other` is the one nearer to the client
                one, other = other, one
                up, down = Histogram(-up.ns, up.weight), Histogram(-down.ns, down.weight)
            fastest_up, fastest_down = int(up.ns.min()), int(down.ns.max())
            offset_ns = (fastest_up + fastest_down) // 2
            comparison = Comparison(abs(fastest_up - fastest_down) // 2, one, other, offset_ns)
            delays = (
                Histogram(np.maximum(up.ns - offset_ns, 0), up.weight),
                Histogram(np.maximum(offset_ns - down.ns, 0), down.weight),
            )
            paths.append(Path(comparison, up.median() - down.median(), delays))
    return paths


def one_way_delays(paths: list[Path], from_listener: bool) -> Histogram:
    """Between the capture points that are farthest apart."""
    least_ns = max(1, _SAME_DISTANCE * max((path.distance_ns for path in paths), default=0))
    return Histogram.merged(path.delays[from_listener] for path in paths if path.distance_ns >= least_ns)


def relate_clocks(inbox: Inbox, outbox: Outbox) -> None:
    """Of the files that are tied together, the first by name is the reference. The surest ties are used."""
    ties: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for uncertainty_ns, one, other, offset_ns in sorted(inbox.notes(link_tables.COMPARISONS), reverse=True):
        ties[one][other], ties[other][one] = (uncertainty_ns, offset_ns), (uncertainty_ns, -offset_ns)
    settled: set[str] = set()
    for reference in sorted(ties):
        reached = {} if reference in settled else {reference: (0, 0)}
        while reached:
            file = min(reached, key=lambda name: (reached[name], name))
            uncertainty_ns, offset_ns = reached.pop(file)
            settled.add(file)
            if file != reference:
                clock = {"offset_ms": offset_ns / 1e6, "uncertainty_ms": uncertainty_ns / 1e6}
                outbox.note(results.CLOCKS, inbox.key, {"file": file, "reference": reference} | clock)
            for other, (more_uncertainty_ns, more_offset_ns) in ties[file].items():
                if other not in settled:
                    estimate = (uncertainty_ns + more_uncertainty_ns, offset_ns + more_offset_ns)
                    reached[other] = min(estimate, reached.get(other, estimate))
