"""Finds where a capture's clock steps or stands still.

A sender numbers its datagrams in order, so a higher number in a later frame cannot be much earlier: there the
clock has stepped back. Files that were joined in the wrong order are no such case, because their numbers go
back with their times. A step forward looks like a pause, unless the send stamps of both ends deny it.
The clock stands still where a whole round trip takes no time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Final

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import NEVER, run_starts
from pubsub_udp.analysis.results import ClockFault
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.link_tables import ClockFaultEvidence
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.analysis.stamps import TICK_NS, wrapped
from pubsub_udp.analysis.timeline import FileClock
from pubsub_udp.capture.columns import Column

_SMALLEST_STEP_BACK_NS: Final = 20_000_000  # A host's interfaces and cores disagree by less.
_SMALLEST_STEP_FORWARD_NS: Final = 10**9
_AGREEMENT: Final = 0.1  # A step's sizes in the two directions must agree to within this share.
_FEWEST_FRAMES: Final = 8  # A standstill needs this many frames with one time in each direction.
_MOST_SIGNS: Final = 64  # A block reports at most this many of each kind.


def write_clock_signs(block: NumberBlock, output: Collector) -> None:
    signs: list[ClockFaultEvidence] = []
    for (flow, start, passed_ns, frames), half_rtt_ns in zip(block.flows, block.half_rtts_ns, strict=True):
        places = np.flatnonzero(passed_ns != NEVER)
        time_ns, frame, is_instant = passed_ns[places], frames[places], half_rtt_ns[places] <= 0
        stamps = block.stamps[start:][places]
        found = [*_steps(time_ns, frame, stamps), *_standstills(time_ns, frame, is_instant)]
        signs += [ClockFaultEvidence(flow, block.from_listener, *each) for each in found]
    if signs:
        output.write(link_tables.CLOCK_SIGNS, (block.connection,), *signs)


def _steps(time_ns: Column, frame: Column, stamps: Column) -> Iterator[tuple[int, int, int, bool]]:
    elapsed_ns = np.diff(time_ns)
    rows = np.flatnonzero((elapsed_ns < -_SMALLEST_STEP_BACK_NS) | (elapsed_ns > _SMALLEST_STEP_FORWARD_NS))
    rows = rows[frame[rows + 1] > frame[rows]]
    is_stamped = np.minimum(stamps[rows], stamps[rows + 1]) != link_tables.NO_STAMP
    elapsed_ns, stamped_ns = elapsed_ns[rows], (stamps[rows + 1] - stamps[rows]) * TICK_NS
    is_back = elapsed_ns < 0
    # A pause may be longer than the stamps' period.
    forward_ns = wrapped(elapsed_ns - stamped_ns) * is_stamped
    step_ns = np.where(is_back, elapsed_ns - np.maximum(wrapped(stamped_ns), 0) * is_stamped, forward_ns)
    for each in np.flatnonzero(is_back | (step_ns > _SMALLEST_STEP_FORWARD_NS))[:_MOST_SIGNS]:
        yield int(frame[rows[each]]), int(frame[rows[each] + 1]), int(step_ns[each]), bool(is_back[each])


def _standstills(time_ns: Column, frame: Column, is_instant: Column) -> Iterator[tuple[int, int, int, bool]]:
    span = _FEWEST_FRAMES - 1
    if not (time_ns[span:] == time_ns[:-span]).any():
        return
    starts = np.flatnonzero(run_starts(time_ns))
    is_long = np.add.reduceat(run_starts(frame), starts, dtype=np.int64) >= _FEWEST_FRAMES
    first, last = np.minimum.reduceat(frame, starts), np.maximum.reduceat(frame, starts)
    for each in np.flatnonzero(is_long & np.logical_or.reduceat(is_instant, starts))[:_MOST_SIGNS]:
        yield int(first[each]), int(last[each]), 0, False


def clock_faults(group: Group, files: Mapping[int, str]) -> list[ClockFault]:
    """Return the faults that one connection shows. `files` gives each flow's path."""
    signs = group.rows(link_tables.CLOCK_SIGNS)
    faults = [
        ClockFault(files[sign.flow], sign.first_frame, sign.last_frame, sign.step_ns)
        for sign in signs
        if sign.is_certain
    ]
    doubtful = sorted((sign for sign in signs if not sign.is_certain), key=lambda s: (s.flow, s.first_frame))
    latest: dict[tuple[int, bool], ClockFaultEvidence] = {}
    for sign in doubtful:
        latest[sign.flow, sign.from_listener] = sign
        other = latest.get((sign.flow, not sign.from_listener))
        if other and sign.first_frame < other.last_frame:
            step_ns = min(sign.step_ns, other.step_ns)
            if abs(sign.step_ns - other.step_ns) <= _AGREEMENT * step_ns:
                last = min(sign.last_frame, other.last_frame)
                faults.append(ClockFault(files[sign.flow], sign.first_frame, last, step_ns))
    return faults


def merged_faults(faults: Iterable[ClockFault]) -> list[ClockFault]:
    """Return each fault once. Every link sees a step between two of its own frames, which narrows it down."""
    merged: list[ClockFault] = []
    ordered = sorted(faults, key=lambda each: (each.file, each.step_ns == 0, each.first_frame))
    for (_, is_standstill), alike in groupby(ordered, lambda each: (each.file, each.step_ns == 0)):
        first, *others = alike
        merged.append(first)
        for fault in others:
            known = merged[-1]
            if is_standstill:
                merged[-1] = known._replace(last_frame=max(known.last_frame, fault.last_frame))
            elif fault.first_frame < known.last_frame:
                # Without stamps, the time between a link's two frames hides a part of a step back.
                last, step_ns = min(known.last_frame, fault.last_frame), min(known.step_ns, fault.step_ns)
                merged[-1] = fault._replace(last_frame=last, step_ns=step_ns)
            else:
                merged.append(fault)
    return merged


def without_steps(faults: Iterable[ClockFault]) -> dict[str, FileClock]:
    """Return, by file, the corrections that take its clock's steps out."""
    steps = defaultdict(list)
    for fault in faults:
        if fault.step_ns:
            steps[fault.file].append((fault.last_frame, fault.step_ns))
    return {file: FileClock(tuple(its_steps)) for file, its_steps in steps.items()}


def describe_fault(fault: ClockFault) -> str:
    if not fault.step_ns:
        return (
            f"its clock stands still between frames {fault.first_frame:,} and {fault.last_frame:,},"
            " so round trips are unknown on the links there, and so is latency without send stamps"
        )
    direction = "back" if fault.step_ns < 0 else "forward"
    return (
        f"its clock steps {direction} by {abs(fault.step_ns) / 1e9:,.3f} s at frame {fault.last_frame:,},"
        " so later times are given as the clock would have gone on"
    )
