"""Traces messages back to their publisher, hop by hop, and says where their time went.

Only ages are compared, so the hops may have been captured by different clocks.
"""

from collections.abc import Iterator
from typing import Final

import numpy as np

from pubsub_udp.analysis.grouping import run_starts
from pubsub_udp.analysis.steps.message_tables import Part, Role
from pubsub_udp.analysis.steps.routes import Routes
from pubsub_udp.capture.columns import Column

UNSEEN: Final = -1  # as the arrival before a passage

Parts = dict[Part, Column]


def youngest_copies(passages: Column, rows: Column) -> Column:
    """Of these rows, one for each batch, in order. The youngest copy is the one that a broker took."""
    rows = rows[np.lexsort((passages["age_ns"][rows], passages["first"][rows]))]
    return rows[run_starts(passages["first"][rows])]


class Ways:
    def __init__(self, arrivals: Column, routes: Routes) -> None:
        """`arrivals` are the passages that reached a broker, from the publisher or from another broker."""
        self._routes = routes
        self.arrivals = arrivals.take(np.flatnonzero(routes["flight_ns"][routes.of(arrivals)] >= 0))
        self.route = routes.of(self.arrivals)
        self._flight_ns = routes["flight_ns"][self.route]
        self._is_published = routes["role"][self.route] == Role.PUBLISHING
        self._inlets = list(self._find_inlets())

        forwarded = np.flatnonzero(~self._is_published)
        self.before = np.full(len(self.arrivals), UNSEEN)
        self.before[forwarded] = self._arrivals_before(self.arrivals.take(forwarded), self.route[forwarded])
        self._doubt_turns(forwarded[self.before[forwarded] != UNSEEN])
        self._is_traced, self._so_far = self._add_up()

    def last_hop(self, passages: Column, flight_ns: Column, before: Column) -> Parts:
        """The time from the arrivals `before` them to the passages' own."""
        arrived_ns = self.arrivals["age_ns"][before] + self._flight_ns[before]
        after_arrival_ns = np.maximum(passages["age_ns"] - arrived_ns, 0)
        resend_ns = np.minimum(passages["resend_ns"], after_arrival_ns)
        return {
            Part.NETWORK: flight_ns,
            Part.RETRANSMISSION: resend_ns,
            Part.BROKER: after_arrival_ns - resend_ns,
        }

    def whole_way(self, deliveries: Column, route: Column) -> tuple[Column, Parts]:
        """The deliveries of which the capture shows every hop, and the parts of their latency."""
        before = self._arrivals_before(deliveries, route)
        traced = np.flatnonzero(np.append(self._is_traced, False)[before])
        before = before[traced]
        last = self.last_hop(deliveries.take(traced), self._routes["flight_ns"][route[traced]], before)
        return traced, {part: ns[before] + last.get(part, 0) for part, ns in self._so_far.items()}

    def _find_inlets(self) -> Iterator[Column]:
        """The rows by which messages came to a broker: first the publisher's, then each channel's."""
        receiver = self._routes.receiver[self.route]
        for broker in np.unique(receiver[self._is_published]):
            yield youngest_copies(self.arrivals, np.flatnonzero(self._is_published & (receiver == broker)))
        for route in np.unique(self.route[~self._is_published]):
            yield youngest_copies(self.arrivals, np.flatnonzero(self.route == route))

    def _arrivals_before(self, passages: Column, route: Column) -> Column:
        """The latest one at the sender. A message passes a broker twice around a rendezvous or a repair."""
        arrivals, routes = self.arrivals, self._routes
        before, sender = np.full(len(passages), UNSEEN), routes.sender[route]
        for inlet in self._inlets:
            rows = np.flatnonzero(sender == routes.receiver[self.route[inlet[0]]])
            first = passages["first"][rows]
            place = np.searchsorted(arrivals["first"][inlet], first, side="right") - 1
            found = inlet[place]
            fits = (place >= 0) & (first <= arrivals["last"][found])
            if not self._is_published[inlet[0]]:
                age_ns, rival = arrivals["age_ns"][found], before[rows]
                # The publisher's own broker serves its subscribers at once, not on the way back down.
                is_local = self._is_published[rival] & (routes["role"][route[rows]] == Role.DELIVERING)
                fits &= age_ns < passages["age_ns"][rows]
                fits &= (rival == UNSEEN) | ((age_ns > arrivals["age_ns"][rival]) & ~is_local)
            before[rows[fits]] = found[fits]
        return before

    def _doubt_turns(self, rows: Column) -> None:
        """One broker's capture cannot show how far a message went before it came back on the same link."""
        sender, receiver = self._routes.sender, self._routes.receiver
        returned_to = receiver[self.route[rows]]
        turns = returned_to == sender[self.route[self.before[rows]]]
        for broker in np.unique(returned_to[turns]):
            if ((sender == broker) | (receiver == broker)).all():
                self.before[rows[turns & (returned_to == broker)]] = UNSEEN

    def _add_up(self) -> tuple[Column, Parts]:
        """Which arrivals lead back to the publisher, and the parts of their age."""
        age_ns, resend_ns = self.arrivals["age_ns"], self.arrivals["resend_ns"]
        so_far = {
            Part.PUBLISHER: age_ns - resend_ns,
            Part.NETWORK: self._flight_ns.copy(),
            Part.RETRANSMISSION: np.minimum(resend_ns, age_ns),
            Part.BROKER: np.zeros_like(age_ns),
        }
        is_traced = self._is_published.copy()
        waiting = np.flatnonzero(self.before != UNSEEN)
        while (is_next := is_traced[self.before[waiting]]).any():
            rows, waiting = waiting[is_next], waiting[~is_next]
            last = self.last_hop(self.arrivals.take(rows), self._flight_ns[rows], self.before[rows])
            for part, ns in so_far.items():
                ns[rows] = ns[self.before[rows]] + last.get(part, 0)
            is_traced[rows] = True
        return is_traced, so_far
