"""Gives each transfer of a block of messages its own one-way delay, with a range that holds the true one."""

import numpy as np

from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import NEVER, group_order, groups
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import message_tables
from pubsub_udp.analysis.stages.routes import Routes
from pubsub_udp.analysis.stamps import ROUNDING_NS, wrapped
from pubsub_udp.capture.columns import Column

Estimates = tuple[Column, Column, Column]  # the best, the lowest and the highest


def timed_transfers(group: Group, routes: Routes) -> Rows:
    """Return the rows of TRANSFERS, with `delay_ns` as the estimate or UNKNOWN, and with more columns.

    `route` is the row in `routes`, and `received_ns` the time of arrival. The true delay is at most `less_ns`
    shorter and `more_ns` longer. `queue_ns` is its part above the link's lowest delay."""
    raw = group.columns(message_tables.TRANSFERS)
    transfers = raw.copy()
    route = transfers["route"] = routes.of(raw["channel"])
    floor_ns = routes["flight_ns"][route]
    is_known = (floor_ns >= 0) & (raw["delay_ns"] != NEVER)
    best, low, high = _estimates(group, raw, is_known)
    # A delay that differs from the link's lowest by no more than the rounding of stamps, or of histograms, is
    # taken to be the lowest.
    rounding_ns = np.where(routes["is_stamped"][route], ROUNDING_NS, floor_ns // 200)
    best = np.where(np.abs(best - floor_ns) <= rounding_ns, floor_ns, np.maximum(best, 0))
    uncertainty_ns = rounding_ns + raw["uncertainty_ns"] + routes["clock_uncertainty_ns"][route]
    transfers["delay_ns"] = np.where(is_known, best, message_tables.UNKNOWN)
    transfers["queue_ns"] = np.maximum(best - floor_ns, 0)
    transfers["less_ns"] = np.clip(best - low + uncertainty_ns, 0, best)
    transfers["more_ns"] = np.maximum(high - best + uncertainty_ns, 0)
    transfers["received_ns"] = (
        raw["time_ns"] + (best * routes["downstream_share"][route]).astype(np.int64) * is_known
    )
    return transfers


def _estimates(group: Group, raw: Rows, is_known: Column) -> Column:
    offsets = _by_channel(group.array(message_tables.CLOCK_OFFSETS), "time_ns")
    unseen = _by_channel(group.array(message_tables.UNSEEN_DELAYS), "ns", "last_ns", "first_ns")
    estimates = np.zeros((3, len(raw)), np.int64)
    order, bounds = group_order(raw["channel"]) if len(raw) else (np.arange(0), [])
    for rows in np.split(order, bounds[1:-1]):
        if len(rows := rows.compress(is_known[rows])):
            channel = int(raw["channel"][rows[0]])
            time_ns, delay_ns = raw["time_ns"][rows], raw["delay_ns"][rows]
            found = (
                by_stamps(offsets[channel], time_ns, delay_ns)
                if channel in offsets
                else by_round_trips(unseen[channel], time_ns, delay_ns)
            )
            for column, values in zip(estimates, found, strict=True):
                column[rows] = values
    return estimates


def _by_channel(rows: Column, *order: str) -> dict[int, Column]:
    """Return each channel's rows, sorted by the last of these columns first."""
    rows = rows.take(np.lexsort([rows[name] for name in order]))
    return {int(own["channel"][0]): own for own in groups(rows, "channel")}


def by_stamps(offsets: Column, time_ns: Column, delay_ns: Column) -> Estimates:
    low_ns, high_ns = (_at(time_ns, offsets["time_ns"], offsets[name]) for name in ("low_ns", "high_ns"))
    best_ns, reach_ns = wrapped(delay_ns - (low_ns + high_ns) // 2), np.abs(high_ns - low_ns) // 2
    return best_ns, best_ns - reach_ns, best_ns + reach_ns


def by_round_trips(unseen: Column, time_ns: Column, seen_ns: Column) -> Estimates:
    """Estimate the delays from half round trips, for a connection without send stamps.

    A queue keeps its order, so a datagram arrives before a later one and has left after an earlier one. That
    gives the upper bound."""
    down, up = (unseen[unseen["is_downstream"] == side] for side in (True, False))
    best_ns = seen_ns + sum(
        _at(time_ns, half["first_ns"] + (half["last_ns"] - half["first_ns"]) // 2, half["ns"])
        for half in (down, up)
    )
    later = down.take(np.searchsorted(down["last_ns"], time_ns), mode="clip")
    earlier = up.take(np.searchsorted(up["first_ns"], time_ns, side="right") - 1, mode="clip")
    high_ns = seen_ns + later["longest_ns"] + np.maximum(later["first_ns"] - time_ns, 0)
    high_ns += earlier["longest_ns"] + np.maximum(time_ns - earlier["last_ns"], 0)
    return best_ns, seen_ns, high_ns


def _at(time_ns: Column, known_ns: Column, values: Column) -> Column:
    return np.asarray(np.interp(time_ns - known_ns[0], known_ns - known_ns[0], values), np.int64)
