"""Sums a client's bins up for the plots: coarsely over the whole capture, and finely around its incidents."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from pubsub_udp.analysis.diagnosis.traffic import SIDES, Client, Period
from pubsub_udp.analysis.keys import ALWAYS, NEVER, greatest, least
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages.client_tables import BIN_NS
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import SECOND_NS

_STEPS: Final = 100
_INCIDENTS: Final = 5


def surroundings(period: Period) -> Period:
    """Return the time that a plot of an incident shows."""
    margin_ns = max(2 * SECOND_NS, period.ns // 2)
    return period.widened(margin_ns, margin_ns)


def timeline_of(client: Client, bins: Rows, incidents: Sequence[Period]) -> dict[str, Any]:
    whole = Period(int(bins["first_ns"].min()), int(bins["first_ns"].max()) + 1)
    spacing_ns = whole.ns * len(SIDES) // len(bins)
    grids = [_grid(each, spacing_ns) for each in (whole, *map(surroundings, incidents[:_INCIDENTS]))]
    edges_ns = np.unique(np.concatenate(grids))
    edges_ns = edges_ns[(edges_ns >= grids[0][0]) & (edges_ns <= grids[0][-1])]
    count = len(edges_ns) - 1
    sides = [bins[bins["from_listener"] == side] for side in SIDES]
    steps = [np.searchsorted(edges_ns, own["first_ns"], side="right") - 1 for own in sides]
    delays_ns = [
        greatest(count, step, np.where(own["most_delay_ns"] == NEVER, ALWAYS, own["most_delay_ns"]))
        for own, step in zip(sides, steps, strict=True)
    ]
    flight_ns = min((each.flight_ns for each in client.connections if each.flight_ns is not None), default=0)
    fastest_ns = (least(count, step, own["least_delay_ns"]) for own, step in zip(sides, steps, strict=True))
    round_trip_ns = sum(np.where(each == NEVER, flight_ns, each) for each in fastest_ns)
    settled_ns = whole.end_ns - SECOND_NS

    def series(side: bool) -> dict[str, Any]:
        own, step, is_timed = sides[side], steps[side], delays_ns[side] != ALWAYS
        # Little's law: what is unacknowledged, on average, is the rate times the round trip.
        in_flight = np.bincount(step, own["size"], count) * round_trip_ns / np.diff(edges_ns)
        lost = np.where(own["last_ns"] < settled_ns, own["failures"], own["lost"])
        return {
            "delay_ms": _known(np.round(delays_ns[side] / 1e6, 3), is_timed),
            "sent": np.bincount(step, own["sent"], count).astype(np.int64).tolist(),
            "lost": np.bincount(step, lost, count).astype(np.int64).tolist(),
            "in_flight_bytes": _known(in_flight.astype(np.int64), is_timed),
        }

    return {
        "link": client.name,
        "between_brokers": client.connections[0].are_brokers,
        "start_ns": edges_ns[:-1].tolist(),
        "end_ns": edges_ns[1:].tolist(),
        "to_broker": series(False),
        "to_client": series(True),
    }


def _grid(period: Period, spacing_ns: int) -> Column:
    """Return edges at multiples of a power of two of bins, so that finer grids divide coarser ones."""
    step_ns = BIN_NS << (max(period.ns // _STEPS, spacing_ns * 9 // 10) // BIN_NS).bit_length()
    return np.arange(period.start_ns // step_ns, -(-period.end_ns // step_ns) + 1) * step_ns


def _known(values: Column, is_known: Column) -> list[Any]:
    return [value if known else None for value, known in zip(values.tolist(), is_known.tolist(), strict=True)]
