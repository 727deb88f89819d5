"""Finds the periods in which nothing got through a link, in one direction or both.

An outage lies between two datagrams that arrived, even if they belong to different connections. The link must
have been tried in between, more often than its usual loss explains. Tries are lost and unanswered datagrams,
the heartbeats that a client owed, and a reconnection.
"""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.diagnosis.silences import gaps_in, quiet_periods
from pubsub_udp.analysis.diagnosis.thresholds import OVERDUE, SHORTEST_NS
from pubsub_udp.analysis.diagnosis.traffic import SIDES, Period, Traffic, touches
from pubsub_udp.analysis.keys import NEVER
from pubsub_udp.analysis.results import Evidence
from pubsub_udp.analysis.stages.client_tables import BIN_NS
from pubsub_udp.analysis.stages.events import has_restarted
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import SECOND_NS

_FEWEST_FAILURES: Final = 2
# A run of failures is an outage if the usual loss is less likely than this to cause one in the capture.
_CHANCE: Final = 0.02
# A reconnection counts as this many failures, since a client tries at least so often before it gives up.
_RECONNECTION: Final = 4
_STEADY_BINS: Final = 4
_LONGEST_RETRY_NS: Final = SECOND_NS  # Early in an outage, retries are at most this far apart.
_NEIGHBOURHOOD_NS: Final = 10 * SECOND_NS  # A link's usual loss is measured this far on each side.


class Outage(NamedTuple):
    period: Period
    sides: tuple[bool, ...]
    is_open: bool  # it lasts until the capture ends, or the connection is closed
    is_direction_known: bool
    reconnections: int
    has_broker_restarted: bool
    has_client_restarted: bool
    evidence: list[Evidence]


class _Gap(NamedTuple):
    """Describes the time between two arrivals in one direction."""

    side: bool
    whole: Period
    period: Period  # the best estimate of the outage in it
    failures: int
    is_open: bool


def find_outages(traffic: Traffic) -> Iterator[Outage]:
    if any(each.is_one_sided for each in traffic.connections):
        return
    arrivals = [_arrivals(traffic, side) for side in SIDES]
    gaps = sorted(
        (gap for side in SIDES for gap in _gaps(traffic, side, arrivals[side])), key=lambda g: g.period
    )
    while gaps:
        together = [gaps.pop(0)]
        while gaps and gaps[0].period.start_ns < max(gap.period.end_ns for gap in together):
            together.append(gaps.pop(0))
        main = max(together, key=lambda gap: (gap.period.ns >= SHORTEST_NS, gap.failures))
        margin_ns = min(traffic.round_trip_ns + BIN_NS, main.period.ns // 3)
        middle = main.period.widened(-margin_ns, -margin_ns)
        others_got_through = touches(*arrivals[not main.side], [middle]).any()
        if others_got_through:
            together = [main]
        period = Period(
            min(gap.period.start_ns for gap in together), max(gap.period.end_ns for gap in together)
        )
        if not others_got_through:
            period = _from_the_last_arrival(traffic, period)
        if period.ns >= SHORTEST_NS and _is_beyond_chance(traffic, together):
            yield _outage(traffic, main, period, (main.side,) if others_got_through else SIDES)


def _from_the_last_arrival(traffic: Traffic, period: Period) -> Period:
    """Move the start of an outage back to the last arrival, if a steady flow stopped then.

    The first failure may come later, because a receiver probes only after a second of quiet."""
    before = Period(period.start_ns - 2 * _LONGEST_RETRY_NS, period.start_ns)
    flows = [traffic.bins_in(side, before) for side in SIDES]
    if all(np.count_nonzero(bins["first_arrived_ask_ns"] != NEVER) < _STEADY_BINS for bins in flows):
        return period
    last_ns = max(int(bins["last_arrival_ns"].max(initial=0)) for bins in flows)
    return Period(min(max(last_ns, period.start_ns - _LONGEST_RETRY_NS), period.start_ns), period.end_ns)


def _arrivals(traffic: Traffic, side: bool) -> tuple[Column, Column]:
    bins = traffic.bins[side][traffic.bins[side]["first_arrival_ns"] != NEVER]
    handshakes_ns = [
        each.time_ns for each in traffic.handshakes if each.from_listener == side and each.has_arrived
    ]
    first_ns, last_ns = (
        np.append(bins[name], np.array(handshakes_ns, np.int64))
        for name in ("first_arrival_ns", "last_arrival_ns")
    )
    return first_ns, last_ns


def _gaps(traffic: Traffic, side: bool, arrivals: tuple[Column, Column]) -> Iterator[_Gap]:
    """Yield the gaps in which the link was tried."""
    failed = traffic.bins[side][traffic.bins[side]["failures"] > 0]
    unanswered_ns = [
        each.time_ns for each in traffic.handshakes if each.from_listener == side and not each.has_arrived
    ]
    overdue = [] if side else list(_overdue(traffic))
    signs = [
        *map(Period, failed["first_failure_ns"].tolist(), failed["last_failure_ns"].tolist()),
        *(Period(time_ns, time_ns) for time_ns in unanswered_ns),
        *(Period(each.first_ns - 1, each.first_ns) for each in traffic.connections[1:]),
        *overdue,
    ]
    # A capture or a window may begin within an outage.
    start_ns = min([int(arrivals[0].min(initial=NEVER - 1)), *(each.start_ns - 1 for each in signs)])
    first_ns, last_ns = (np.append(times_ns, start_ns) for times_ns in arrivals)
    wholes = np.array(gaps_in(first_ns, last_ns, traffic.end_ns + 1), np.int64).reshape(-1, 2)
    for whole in map(Period._make, wholes[touches(wholes[:, 0] + 1, wholes[:, 1] - 1, signs)].tolist()):
        whole, is_open = _while_connected(traffic, whole)
        bins = traffic.bins_in(side, whole)
        bins = bins[(bins["last_failure_ns"] > whole.start_ns) & (bins["first_failure_ns"] < whole.end_ns)]
        handshakes_ns = [time_ns for time_ns in unanswered_ns if whole.start_ns < time_ns < whole.end_ns]
        silent = [each for each in overdue if each.overlap_ns(whole) > 0]
        failures = int(bins["failures"].sum()) + len(handshakes_ns)
        failures += _RECONNECTION * (bool(silent) or _reconnections(traffic, whole) > 0)
        tries_ns = [*bins["first_failure_ns"].tolist(), *bins["last_failure_ns"].tolist(), *handshakes_ns]
        tries_ns += [each.start_ns for each in silent]
        if tries_ns and whole.ns >= SHORTEST_NS:
            yield _Gap(
                side, whole, _estimate(whole, min(tries_ns), max(tries_ns), is_open), failures, is_open
            )


def _overdue(traffic: Traffic) -> Iterator[Period]:
    """Yield the periods in which the client owed heartbeats, and the capture has not just missed them."""
    for quiet in quiet_periods(traffic, False, traffic.end_ns + 1):
        connection = traffic.connection_at(quiet.start_ns)
        keepalive_ns = connection.keepalive_ns or traffic.connection_at(quiet.end_ns).keepalive_ns
        if keepalive_ns and quiet.ns >= OVERDUE * keepalive_ns:
            bins = traffic.bins_in(False, quiet.widened(-1, -1))
            if (bins["sent"] - bins["seen"] - bins["lost"]).sum() < _FEWEST_FAILURES:
                yield quiet


def _while_connected(traffic: Traffic, gap: Period) -> tuple[Period, bool]:
    """Cut a gap where its connection was closed, or the client went to another broker.

    Also return whether the gap is open, which means that the link is not seen to come back."""
    connection, later = traffic.connection_at(gap.start_ns), traffic.connection_at(gap.end_ns)
    has_come_back = (
        has_restarted(connection, later) and later.identity.instance == connection.identity.instance
    )
    if connection.closed_ns is not None and not has_come_back:
        return Period(gap.start_ns, min(gap.end_ns, connection.closed_ns)), gap.end_ns > connection.closed_ns
    if gap.end_ns <= traffic.end_ns:
        return gap, False
    elsewhere = (
        each.first_ns
        for each in traffic.client.connections
        if each.first_ns > gap.start_ns and each.identity.listener != traffic.listener and any(each.payloads)
    )
    moved_ns = next(elsewhere, None)
    return Period(gap.start_ns, min(moved_ns or traffic.end_ns, traffic.end_ns)), moved_ns is None


def _reconnections(traffic: Traffic, gap: Period) -> int:
    return sum(each is not traffic.first for each in traffic.begun_in(gap))


def _estimate(gap: Period, first_try_ns: int, last_try_ns: int, is_open: bool) -> Period:
    """Return the outage within a gap. Each of its ends is put midway between a success and a failure."""
    first_try_ns, last_try_ns = max(first_try_ns, gap.start_ns), min(last_try_ns, gap.end_ns)
    start_ns = first_try_ns - min(first_try_ns - gap.start_ns, _LONGEST_RETRY_NS) // 2
    end_ns = gap.end_ns if is_open else gap.end_ns - min(gap.end_ns - last_try_ns, _LONGEST_RETRY_NS) // 2
    return Period(start_ns, end_ns)


def _is_beyond_chance(traffic: Traffic, gaps: Sequence[_Gap]) -> bool:
    """Return whether the gaps have more failures than the usual loss explains.

    The usual loss is that before the gaps or after them, whichever is higher."""
    chance = float(sum(int(bins["sent"].sum()) for bins in traffic.bins))
    for gap in gaps:
        start_ns, end_ns = gap.whole
        near = (
            Period(start_ns - _NEIGHBOURHOOD_NS, start_ns - BIN_NS),
            Period(end_ns + BIN_NS, end_ns + _NEIGHBOURHOOD_NS),
        )
        around = [traffic.bins_in(gap.side, period) for period in near]
        loss = max((bins["lost"].sum() + 0.02) / (bins["sent"].sum() + 5) for bins in around)
        chance *= float(loss) ** gap.failures
    return sum(gap.failures for gap in gaps) >= _FEWEST_FAILURES and chance < _CHANCE


def _outage(traffic: Traffic, main: _Gap, period: Period, sides: tuple[bool, ...]) -> Outage:
    side, whole = main.side, main.whole
    before = traffic.bins_in(side, Period(whole.start_ns - BIN_NS, whole.start_ns))
    during = traffic.bins_in(side, period)
    after = traffic.bins_in(side, Period(whole.end_ns, whole.end_ns + 8 * BIN_NS))
    evidence = [
        *traffic.evidence("the link still works", before, 0),
        *traffic.evidence(
            "the first to fail",
            during[during["failures"] > during["sent"] - during["seen"]],
            0,
            "failure_frame",
        ),
        *(() if main.is_open else traffic.evidence("it works again", after, 0, "last_frame")),
    ]
    earlier, later = traffic.connection_at(whole.start_ns), traffic.connection_at(whole.end_ns + BIN_NS)
    has_client_restarted = earlier.identity.instance != later.identity.instance
    is_told = all(traffic.bins_in(each, period)["lost"].any() for each in SIDES)
    return Outage(
        period=period,
        sides=sides,
        is_open=main.is_open and not has_client_restarted,
        is_direction_known=len(sides) == 1
        or is_told
        or (traffic.is_seen_at_client and traffic.is_seen_at_listener),
        reconnections=0 if main.is_open else _reconnections(traffic, whole),
        has_broker_restarted=has_restarted(earlier, later),
        has_client_restarted=has_client_restarted,
        evidence=evidence,
    )
