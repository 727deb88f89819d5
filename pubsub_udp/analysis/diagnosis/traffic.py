"""Holds one client's traffic with one broker, over all their connections."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.keys import NEVER, hexadecimal
from pubsub_udp.analysis.results import Cause, Evidence, Verdict
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages.client_tables import BIN_NS, Connection
from pubsub_udp.analysis.stages.message_tables import Role
from pubsub_udp.capture.columns import Column

SIDES: Final = (False, True)  # by from_listener
DIRECTIONS: Final = ("to broker", "to client")
BOTH: Final = "both"
_MOST_CONNECTIONS_NAMED: Final = 8


class Period(NamedTuple):
    start_ns: int
    end_ns: int

    @property
    def ns(self) -> int:
        return self.end_ns - self.start_ns

    def overlap_ns(self, other: "Period") -> int:
        """Return how long the two periods overlap. The result is negative if they lie apart."""
        return min(self.end_ns, other.end_ns) - max(self.start_ns, other.start_ns)

    def widened(self, before_ns: int, after_ns: int) -> "Period":
        return Period(self.start_ns - before_ns, self.end_ns + after_ns)


def period_of(verdict: Verdict) -> Period:
    return Period(verdict.start_ns, verdict.end_ns)


def touches(first_ns: Column, last_ns: Column, periods: Iterable[Period]) -> Column:
    """Return which spans of time overlap any of the periods."""
    starts, ends = np.array([*sorted(periods), (NEVER, NEVER)], np.int64).T
    found: Column = starts[np.searchsorted(np.maximum.accumulate(ends), first_ns)] <= last_ns
    return found


def last_used(connections: Sequence[Connection]) -> Connection:
    """Return the latest connection that got as far as a round trip, and was not just an attempt."""
    return next((each for each in reversed(connections) if each.flight_ns is not None), connections[-1])


class Client(NamedTuple):
    """Holds what a client's traffic with all its brokers has in common."""

    name: str  # the client's name, or else its address, or the names of two brokers
    connections: Sequence[Connection]  # in order
    files: Mapping[int, str]  # by flow
    message_bins: Column  # in order


class Traffic:
    def __init__(self, client: Client, listener: int, bins: Rows) -> None:
        self.client = client
        self.listener = listener
        self.connections = [each for each in client.connections if each.identity.listener == listener]
        self.first = self.connections[0]
        self.end_ns = max(each.identity.end_ns for each in self.connections)
        flights_ns = [each.flight_ns for each in self.connections if each.flight_ns is not None]
        self.flight_ns = min(flights_ns, default=None)
        self.round_trip_ns = 2 * (self.flight_ns or 0)
        self.is_stamped = all(each.is_stamped or each.flight_ns is None for each in self.connections)
        self.is_seen_at_client = any(each.is_seen_at_client for each in self.connections)
        self.is_seen_at_listener = any(each.is_seen_at_listener for each in self.connections)
        # A live analysis forgets a connection's old bins.
        since_ns = max(each.since_ns for each in self.connections)
        bins = bins.take(np.flatnonzero(bins["first_ns"] >= since_ns))
        self.bins: list[Rows] = [
            bins[bins["from_listener"] == side].sorted_by("first_ns", "frame", "sent") for side in SIDES
        ]
        self.handshakes = sorted(
            each
            for connection in self.connections
            for each in connection.handshakes
            if each.time_ns >= since_ns
        )
        self._starts_ns = np.array([each.first_ns for each in self.connections])

    def carries_messages(self, side: bool) -> bool:
        return any(each.payloads[side] for each in self.connections)

    def connection_at(self, time_ns: int) -> Connection:
        """Return the latest connection that had begun by then."""
        return self.connections[max(int(np.searchsorted(self._starts_ns, time_ns, side="right")) - 1, 0)]

    def begun_in(self, period: Period) -> list[Connection]:
        start, end = np.searchsorted(self._starts_ns, period, side="right")
        return self.connections[start:end]

    def bins_in(self, side: bool, period: Period) -> Rows:
        bins = self.bins[side]
        start, end = np.searchsorted(bins["first_ns"], [period.start_ns - BIN_NS, period.end_ns + 1])
        near = bins.take(np.arange(start, end))
        return near.take(np.flatnonzero(near["last_ns"] >= period.start_ns))

    def messages(self, period: Period, sides: Iterable[bool] = SIDES, count: str = "messages") -> int:
        """Return how many of the messages that went these ways were published in the period."""
        all_bins = self.client.message_bins
        start, end = np.searchsorted(
            all_bins["bin"], [period.start_ns // BIN_NS, period.end_ns // BIN_NS + 1]
        )
        bins = all_bins[start:end]
        roles = [Role.FORWARDING, *(Role.DELIVERING if side else Role.PUBLISHING for side in sides)]
        bins = bins[np.isin(bins["role"], roles)]
        start_ns = bins["bin"] * BIN_NS
        within_ns = np.minimum(start_ns + BIN_NS, period.end_ns) - np.maximum(start_ns, period.start_ns)
        return round(int((bins[count] * np.maximum(within_ns // 1000, 0)).sum()) / (BIN_NS // 1000))

    def evidence(self, what: str, bins: Rows, row: int, frame: str = "frame") -> list[Evidence]:
        """Name a frame of one of these bins, if there are any."""
        if not len(bins) or not bins[frame][row]:
            return []
        return [Evidence(what, self.client.files[int(bins["flow"][row])], int(bins[frame][row]))]

    def way(self, sides: Sequence[bool]) -> str:
        """Return words for these directions, such as "to the broker"."""
        if len(sides) > 1:
            return "in both directions"
        if self.first.are_brokers:
            return f"towards {self.first.caller if sides[0] else self.first.listener}"
        return "from the broker" if sides[0] else "to the broker"

    def verdict(
        self,
        cause: Cause,
        period: Period,
        sides: Sequence[bool],
        messages: int = 0,
        text: str = "",
        advice: str = "",
        evidence: Iterable[Evidence] = (),
        capture_next: str | None = None,
    ) -> Verdict:
        direction = None if not sides else BOTH if len(sides) > 1 else DIRECTIONS[sides[0]]
        near = period.widened(BIN_NS, 8 * BIN_NS)
        ids = list(
            dict.fromkeys(each.id for each in (self.connection_at(near.start_ns), *self.begun_in(near)))
        )
        are_brokers = self.first.are_brokers
        return Verdict(
            cause=cause.value,
            client=None if are_brokers else self.client.name,
            direction=None if are_brokers and direction != BOTH else direction,
            start_ns=period.start_ns,
            end_ns=period.end_ns,
            messages=messages,
            text=text,
            undelivered=0,
            advice=advice,
            capture_next=capture_next,
            evidence=tuple(evidence),
            broker=self.first.listener,
            between_brokers=are_brokers,
            link=self.client.name,
            connections=tuple(map(hexadecimal, ids[:_MOST_CONNECTIONS_NAMED])),
        )
