"""Finds when each subscriber first had each message, where it has had several connections.

When a connection breaks, the broker sends again all that was not acknowledged. The subscriber may have had
some of that already, and then drops it. Its own capture shows that. The broker's capture cannot: it depends
on where the path broke, which is taken to be half-way.
"""

import numpy as np

from pubsub_udp.analysis.keys import ALWAYS, greatest
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.spans import merge_spans
from pubsub_udp.analysis.stages.routes import Routes
from pubsub_udp.capture.columns import Column


def first_receipts(sent: Rows, is_received: Column, routes: Routes) -> Rows:
    """Return transfers that hold each message once for each subscriber. `sent` are those to subscribers."""
    received = sent[is_received]
    if len(np.unique(routes["subscriber"])) == len(routes["subscriber"]) or not len(received):
        return received
    first, last = routes.spans(received)
    order = np.lexsort((received["received_ns"], first))
    answered, first, last = received.take(order), first[order], last[order]
    received = answered.copy()
    repeated = np.maximum(np.maximum.accumulate(last)[:-1] + 1 - first[1:], 0)
    received["first"] = answered["first"] + np.append(0, repeated)
    if not is_received.all():
        unanswered = sent[~is_received]
        _widen_range(received, first, last, unanswered, routes)
        _use_earlier_copy(received, first, unanswered, answered, routes)
    return received[received["first"] <= received["last"]]


def _widen_range(received: Rows, first: Column, last: Column, unanswered: Rows, routes: Routes) -> None:
    """Lower the bound on the latency of messages that were also sent unanswered. Only the ACK may be lost."""
    starts, ends = merge_spans(*routes.spans(unanswered))
    place = np.searchsorted(starts, last, side="right") - 1
    rows = (place >= 0) & (first <= ends[place])
    received["less_ns"] = np.where(rows, received["age_ns"] + received["delay_ns"], received["less_ns"])


def _use_earlier_copy(
    received: Rows, first: Column, unanswered: Rows, answered: Rows, routes: Routes
) -> None:
    """Date a receipt back to an earlier, unanswered copy that probably arrived.

    That is one that left within half a round trip of its connection's last acknowledged message."""
    route, count = unanswered["route"], len(routes["channel"])
    latest_ns = greatest(count, answered["route"], answered["time_ns"])[route]
    is_probable = (routes["is_seen_at_sender"] & ~routes["is_seen_at_receiver"])[route] & (
        latest_ns != ALWAYS
    )
    is_probable &= unanswered["time_ns"] <= latest_ns + routes["flight_ns"][route]
    unanswered, route = unanswered[is_probable], route[is_probable]
    its_first, _ = routes.spans(unanswered)
    rows = np.minimum(np.searchsorted(first, its_first), len(first) - 1)
    earlier_ns = received["time_ns"][rows] - received["crossing_ns"][rows] - unanswered["time_ns"]
    fits = (first[rows] == its_first) & (received["last"][rows] == unanswered["last"])
    fits &= (earlier_ns > 0) & (received["age_ns"][rows] >= earlier_ns) & (received["delay_ns"][rows] >= 0)
    gain_ns = np.zeros(len(received), np.int64)
    gain_ns[rows[fits]] = earlier_ns[fits]
    for name in ("age_ns", "time_ns", "received_ns", "less_ns"):
        received[name] = received[name] - gain_ns
    received["more_ns"] = received["more_ns"] + gain_ns
    received["resend_ns"] = received["resend_ns"] * (gain_ns == 0)
