"""Chooses the datagrams of an incident that a time-sequence plot shows."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from pubsub_udp.analysis.diagnosis.link_series import surroundings
from pubsub_udp.analysis.diagnosis.traffic import DIRECTIONS, Period
from pubsub_udp.analysis.keys import NEVER, hexadecimal
from pubsub_udp.analysis.results import Fate, Figures
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import SECOND_NS

_LONGEST_NS: Final = 30 * SECOND_NS
_LEAD_NS: Final = 3 * SECOND_NS
_MOST_MARKS: Final = 1500  # of each kind


def plotted_period(verdict: Figures) -> Period:
    """Return the incident with its surroundings, or the start of a long one."""
    start_ns, end_ns = surroundings(Period(verdict["start_ns"], verdict["end_ns"]))
    start_ns = max(start_ns, verdict["start_ns"] - _LEAD_NS)
    return Period(start_ns, min(end_ns, start_ns + _LONGEST_NS))


def marks_of(datagrams: Column, direction: str | None) -> Iterator[Figures]:
    """Yield the plot's marks for rows of DATAGRAMS. Unless `direction` is a single one, show the busier."""
    datagrams = np.sort(datagrams, order=["connection", "number"])
    is_down = datagrams["from_listener"]
    side = DIRECTIONS.index(direction) if direction in DIRECTIONS else int(2 * is_down.sum() >= len(is_down))
    rows = datagrams[is_down == side]
    is_lost = rows["fate"] == Fate.LOST
    # The ACKs tell of older numbers too, which the plot has no time for.
    is_timed = rows["captured"] | (rows["time_ns"] > rows["time_ns"][rows["captured"]].min(initial=NEVER))
    kinds = {
        "sent": rows["captured"] & ~rows["retransmission"] & ~is_lost,
        "resent": rows["retransmission"] & ~is_lost,
        "lost": is_lost & is_timed,
        "acknowledged": rows["ack_ns"] != NEVER,
    }
    for event, is_chosen in kinds.items():
        chosen = rows[is_chosen][:: max(-(-int(is_chosen.sum()) // _MOST_MARKS), 1)]
        time = "ack_ns" if event == "acknowledged" else "time_ns"
        for connection, number, time_ns in chosen[["connection", "number", time]].tolist():
            yield {
                "connection": hexadecimal(connection),
                "direction": DIRECTIONS[side],
                "event": event,
                "number": number,
                "time_ns": time_ns,
            }
