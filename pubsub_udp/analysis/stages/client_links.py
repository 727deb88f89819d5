"""Passes a connection's bins and handshakes on to the stage that examines its client."""

from collections.abc import Collection

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.keys import NEVER
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import client_tables
from pubsub_udp.analysis.stages.client_tables import Connection, Handshake
from pubsub_udp.analysis.stages.link_tables import Unnumbered
from pubsub_udp.analysis.stages.path_delays import PathDelays
from pubsub_udp.wire.handshake import Verdict
from pubsub_udp.wire.header import Kind


def bins_since(all_bins: Rows, seen: int) -> int:
    """Return the time from which both directions have bins, or 0 if the bins hold all `seen` datagrams."""
    if all_bins["seen"].sum() >= seen:
        return 0
    sides = [all_bins["first_ns"][all_bins["from_listener"] == side] for side in (False, True)]
    return max((int(side.min()) for side in sides if len(side)), default=0)


def write_client_bins(all_bins: Rows, connection: Connection, delays: PathDelays, output: Collector) -> None:
    """Complete the bins' delays, and note when each broker was sending."""
    identity = connection.identity
    for from_listener in (False, True):
        bins = all_bins[all_bins["from_listener"] == from_listener]
        is_timed = (bins["least_delay_ns"] != NEVER) & delays.is_known & (connection.flight_ns is not None)
        for extreme in ("least", "most"):
            delay_ns = np.full(len(bins), NEVER)
            if is_timed.any():
                timed = bins[is_timed]
                raw_ns = timed[f"{extreme}_delay_ns"]
                delay_ns[is_timed] = delays.estimate_ns(from_listener, timed["first_arrival_ns"], raw_ns)
            bins[f"{extreme}_delay_ns"] = delay_ns
            bins[f"{extreme}_queue_ns"] = np.where(is_timed, delay_ns - (connection.flight_ns or 0), NEVER)
        bins["listener"] = identity.listener
        columns = {name: bins[name] for name in client_tables.CLIENT_BINS.columns}
        output.write_array(client_tables.CLIENT_BINS, (identity.client,), columns)
        if from_listener or connection.are_brokers:
            output.add(
                client_tables.BROKER_ACTIVITY,
                len(sending := bins[bins["seen"] > 0]),
                capture=0,
                broker=identity.listener if from_listener else identity.caller,
                bin=sending["first_seen_ns"] // client_tables.BIN_NS,
            )


def handshakes_of(packets: Collection[Unnumbered], went_on: bool) -> tuple[Handshake, ...]:
    """Return the handshake packets, each with whether it arrived.

    An RTS arrived if it was answered. If the connection `went_on`, so did the last CTS of each stage."""
    answers = sorted((each for each in packets if each.kind == Kind.CTS), key=lambda each: each.time_ns)
    answered = {each.number for each in answers}
    last = {each.verdict: each.number for each in answers if went_on or each.verdict == Verdict.REFUSE}
    found = {
        Handshake(
            each.time_ns, each.from_listener, each.number in (last.values() if each in answers else answered)
        )
        for each in packets
        if each.kind in (Kind.RTS, Kind.CTS)
    }
    return tuple(sorted(found))
