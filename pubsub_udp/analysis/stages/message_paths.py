"""Traces messages back to their publisher, hop by hop, and says where their time went.

A *transfer* is a run of messages on one channel, and an *arrival* is a transfer that reached a broker. Every
record carries its age, so a delivery's latency is about that age plus the delay on the last hop. Each
transfer is matched with the arrival that brought its messages to the sender. Along that chain, the latency
divides into time in the publisher, the network, retransmissions and brokers. The parts are known only if the
chain reaches the publisher.

Across brokers only ages are compared, so the hops may have been captured by different clocks."""

from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.keys import NEVER, factorize, run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages.message_tables import Part, Role
from pubsub_udp.analysis.stages.routes import Routes
from pubsub_udp.capture.columns import Column

UNSEEN: Final = -1  # The capture lacks the arrival that came before a transfer.
_BATCHING_NS: Final = 1_000_000  # messages that are published within this time share one age
_SOCKET_WAIT_NS: Final = 100_000_000  # A broker overestimates the queue on a link by less than this.

Parts = dict[Part, Column]


def youngest_copies(transfers: Rows, rows: Column) -> Column:
    """Return the youngest of these rows for each batch, in order. That copy is the one that a broker took."""
    rows = rows[np.lexsort((transfers["age_ns"][rows], transfers["first"][rows]))]
    return rows[run_starts(transfers["first"][rows])]


class Latencies(NamedTuple):
    timed: Column  # the deliveries that have a latency
    ns: Column  # the latency of each timed delivery
    traced: Column  # the positions in `timed` of those whose every hop is in the capture
    parts: Parts  # of the traced ones
    before: Column  # each timed delivery's arrival at its sender, or UNSEEN


class MessagePaths:
    def __init__(self, arrivals: Rows, routes: Routes) -> None:
        """Trace `arrivals`, the transfers that reached a broker from the publisher or from another broker."""
        self._routes = routes
        self.arrivals = arrivals[arrivals["delay_ns"] >= 0]
        self.route = self.arrivals["route"]
        self._is_published = routes["role"][self.route] == Role.PUBLISHING
        self._arrivals_by_source = list(self._find_ingresses())
        # A broker adds a queue to an age only if send stamps show it. Else it adds just the flight.
        self._is_stamped = routes["is_stamped"][self.route]
        self._counted_ns = np.where(
            self._is_stamped, self.arrivals["delay_ns"], routes["flight_ns"][self.route]
        )

        forwarded = np.flatnonzero(~self._is_published)
        self.before = np.full(len(self.arrivals), UNSEEN)
        self.before[forwarded] = self._arrivals_before(self.arrivals.take(forwarded), self.route[forwarded])
        self._unlink_round_trips(forwarded[self.before[forwarded] != UNSEEN])
        self._arrivals_by_depth = list(self._find_generations())
        self._is_traced = self._is_published.copy()
        self._uncounted_ns = self.arrivals["delay_ns"] - self._counted_ns
        self._so_far = {
            Part.PUBLISHER: self.arrivals["age_ns"] - self.arrivals["resend_ns"],
            Part.NETWORK: self.arrivals["delay_ns"].copy(),
            Part.QUEUE: self.arrivals["queue_ns"].copy(),
            Part.RETRANSMISSION: np.minimum(self.arrivals["resend_ns"], self.arrivals["age_ns"]),
            Part.BROKER: np.zeros(len(self.arrivals), np.int64),
        }
        for rows in self._arrivals_by_depth:
            before, transfers = self.before[rows], self.arrivals.take(rows)
            last, uncounted_ns = self.last_hop(transfers, before)
            for part, ns in self._so_far.items():
                ns[rows] = ns[before] + last.get(part, 0)
            self._is_traced[rows] = self._is_traced[before]
            self._uncounted_ns[rows] += uncounted_ns

    def ages_ns(self, rows: Column) -> Column:
        """Return the time from publishing to these arrivals."""
        ages_ns: Column = self.arrivals["age_ns"][rows] + self._counted_ns[rows] + self._uncounted_ns[rows]
        return ages_ns

    def last_hop(self, transfers: Rows, before: Column) -> tuple[Parts, Column]:
        """Return the parts of the time since the arrivals `before` them, and what their ages leave out."""
        after_arrival_ns, uncounted_ns = self._times_in_the_broker(transfers, before)
        after_arrival_ns = np.maximum(after_arrival_ns, 0)
        resend_ns = np.minimum(transfers["resend_ns"], after_arrival_ns)
        return {
            Part.NETWORK: transfers["delay_ns"],
            Part.QUEUE: transfers["queue_ns"],
            Part.RETRANSMISSION: resend_ns,
            Part.BROKER: after_arrival_ns - resend_ns,
        }, uncounted_ns

    def latencies(self, deliveries: Rows, route: Column) -> Latencies:
        timed = np.flatnonzero((deliveries["age_ns"] >= 0) & (deliveries["delay_ns"] >= 0))
        if len(timed) < len(deliveries):
            deliveries, route = deliveries.take(timed), route[timed]
        before = self._arrivals_before(deliveries, route)
        ns = deliveries["age_ns"] + deliveries["delay_ns"]
        seen = np.flatnonzero(before != UNSEEN)
        last, uncounted_ns = self.last_hop(
            deliveries if len(seen) == len(ns) else deliveries.take(seen), before[seen]
        )
        ns[seen] = np.maximum(ns[seen] + uncounted_ns, 0)
        is_traced = self._is_traced[before[seen]]
        parts = {
            part: (so_far[before[seen]] + last.get(part, 0))[is_traced]
            for part, so_far in self._so_far.items()
        }
        return Latencies(timed, ns, seen[is_traced], parts, before)

    def latency_range(self, deliveries: Rows, route: Column, latencies: Latencies) -> tuple[Column, Column]:
        """Return the bounds of the timed deliveries' latencies. The upper one is NEVER if there is none."""
        arrivals = self.arrivals
        less_ns, more_ns = self._errors_before(
            arrivals, self.route, ~self._is_published & (self.before == UNSEEN)
        )
        for rows in self._arrivals_by_depth:
            less_ns[rows] += less_ns[self.before[rows]] + self._overcount_ns(
                arrivals[rows], self.before[rows]
            )
            more_ns[rows] += more_ns[self.before[rows]]
        is_seen = latencies.before != UNSEEN
        last_less_ns, last_more_ns = self._errors_before(deliveries, route, ~is_seen)
        before = latencies.before[is_seen]
        last_less_ns[is_seen] += less_ns[before] + self._overcount_ns(deliveries[is_seen], before)
        last_more_ns[is_seen] += more_ns[before]
        high_ns = np.minimum(latencies.ns + last_more_ns + _BATCHING_NS, 2.0**62).astype(np.int64)
        low_ns = np.maximum(latencies.ns - last_less_ns - _BATCHING_NS, 0).astype(np.int64)
        return low_ns, np.where(np.isinf(last_more_ns), NEVER, high_ns)

    def _overcount_ns(self, transfers: Rows, before: Column) -> Column:
        """Return how much of the time in a broker may be an overestimate of the previous link's delay."""
        waits_ns = np.maximum(self._times_in_the_broker(transfers, before)[0] - transfers["resend_ns"], 0)
        return np.where(self._is_timed_at_the_broker(transfers, before), 0, waits_ns)

    def _errors_before(self, transfers: Rows, route: Column, is_first: Column) -> tuple[Column, Column]:
        """Return how much shorter and longer the delays may be. `is_first` marks transfers after unseen hops.

        Each of those hops has put half of its round trip into the age, and may have taken none or all of it.
        If it had no stamps, it may also have had a queue of any length."""
        unseen_ns = (transfers["age_ns"] - transfers["resend_ns"]).clip(0) * is_first.astype(np.float64)
        hidden_ns = np.where(is_first & ~self._routes["is_stamped"][route], np.inf, unseen_ns)
        return transfers["less_ns"] + unseen_ns, transfers["more_ns"] + hidden_ns

    def _is_timed_at_the_broker(self, transfers: Rows, before: Column) -> Column:
        routes = self._routes
        is_timed: Column = routes["is_seen_at_sender"][transfers["route"]]
        return is_timed & routes["is_seen_at_receiver"][self.route[before]]

    def _times_in_the_broker(self, transfers: Rows, before: Column) -> tuple[Column, Column]:
        """Return the time since the arrivals `before` them, and the earlier time that their ages leave out.

        A broker's own capture shows the first directly. Else it is what the age has grown by, less what the
        broker has probably added for the link before.
        """
        arrivals = self.arrivals
        by_age_ns = transfers["age_ns"] - arrivals["age_ns"][before] - self._counted_ns[before]
        # A broker counts a queue only once a round trip has confirmed it, so it may have added less.
        behind_ns = np.clip(-by_age_ns, 0, arrivals["queue_ns"][before] * self._is_stamped[before])
        by_capture_ns = transfers["time_ns"] - transfers["crossing_ns"] - arrivals["time_ns"][before]
        # A broker's own `--pcap` has the time of reading, and so lacks a long wait in its socket.
        has_waited = self._is_stamped[before] & (by_age_ns - by_capture_ns > _SOCKET_WAIT_NS)
        is_timed = self._is_timed_at_the_broker(transfers, before) & ~has_waited
        ns = np.where(is_timed, by_capture_ns, by_age_ns + behind_ns)
        return ns, self._uncounted_ns[before] + ns - by_age_ns

    def _find_ingresses(self) -> Iterator[Column]:
        """Yield the publisher's arrivals at each run of a broker, and then each forwarding channel's."""
        receiver, incarnation = self._routes.receiver[self.route], self._routes["incarnation"][self.route]
        published = np.flatnonzero(self._is_published)
        codes, examples = factorize(receiver[published], incarnation[published])
        runs = (youngest_copies(self.arrivals, published[codes == code]) for code in range(len(examples)))
        yield from sorted(runs, key=lambda rows: self.arrivals["time_ns"][rows].min())
        for route in np.unique(self.route[~self._is_published]):
            yield youngest_copies(self.arrivals, np.flatnonzero(self.route == route))

    def _arrivals_before(self, transfers: Rows, route: Column) -> Column:
        """Return each transfer's latest arrival at its sender, or UNSEEN.

        There may be several, since a message passes a broker twice around a rendezvous or a repair."""
        arrivals, routes = self.arrivals, self._routes
        before, sender = np.full(len(transfers), UNSEEN), routes.sender[route]
        for ingress in self._arrivals_by_source:
            rows = np.flatnonzero(sender == routes.receiver[self.route[ingress[0]]])
            first = transfers["first"][rows]
            place = np.searchsorted(arrivals["first"][ingress], first, side="right") - 1
            found = ingress[place]
            fits = (place >= 0) & (first <= arrivals["last"][found])
            if self._is_published[ingress[0]]:
                # After a restart the publisher sends again, and that copy is the one that the new run has.
                is_same_run = (
                    routes["incarnation"][route[rows]] == routes["incarnation"][self.route[ingress[0]]]
                )
                fits &= (before[rows] == UNSEEN) | is_same_run
            else:
                age_ns, rival = arrivals["age_ns"][found], before[rows]
                # The publisher's own broker serves its subscribers at once, not on the way back down.
                is_local = self._is_published[rival] & (routes["role"][route[rows]] == Role.DELIVERING)
                fits &= age_ns < transfers["age_ns"][rows]
                fits &= (rival == UNSEEN) | ((age_ns > arrivals["age_ns"][rival]) & ~is_local)
            before[rows[fits]] = found[fits]
        return before

    def _unlink_round_trips(self, rows: Column) -> None:
        """Forget the earlier arrival of a message that came back on the same link, in one broker's capture.

        That capture cannot show how far the message went before it turned round."""
        sender, receiver = self._routes.sender, self._routes.receiver
        returned_to = receiver[self.route[rows]]
        turns = returned_to == sender[self.route[self.before[rows]]]
        for broker in np.unique(returned_to[turns]):
            if ((sender == broker) | (receiver == broker)).all():
                self.before[rows[turns & (returned_to == broker)]] = UNSEEN

    def _find_generations(self) -> Iterator[Column]:
        """Yield the arrivals in rounds, so that each comes after the one that it follows."""
        is_done = self.before == UNSEEN
        waiting = np.flatnonzero(~is_done)
        while (is_next := is_done[self.before[waiting]]).any():
            rows, waiting = waiting[is_next], waiting[~is_next]
            is_done[rows] = True
            yield rows
