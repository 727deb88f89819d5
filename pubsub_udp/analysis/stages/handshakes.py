"""Judges the datagrams outside the numbering. No ACK counts them, so only what follows tells their fate."""

from collections.abc import Collection
from typing import Final

from pubsub_udp.analysis.stages.link_tables import Unnumbered
from pubsub_udp.analysis.stages.loss import Counts
from pubsub_udp.wire.handshake import Verdict
from pubsub_udp.wire.header import Kind

# After this many round trips, an answer that has had no effect is lost and not just late.
_PATIENCE: Final = 1.5


def count_unnumbered(
    packets: Collection[Unnumbered],
    from_listener: bool,
    client_went_on: bool,
    round_trip_ns: int | None,
    earlier_attempts: int,
) -> Counts:
    """Count one direction's unnumbered datagrams.

    `client_went_on` says that the client sent numbered datagrams, so an ACCEPT reached it.

    `earlier_attempts` is how many times it asked before the window."""
    asked, answered = _by_number(packets, Kind.RTS), _by_number(packets, Kind.CTS)
    counts = (
        _answers(asked, answered, client_went_on, round_trip_ns)
        if from_listener
        else _requests(asked, answered, earlier_attempts)
    )
    responses = _by_number(packets, Kind.RESPONSE)
    for kind, number in {(p.kind, p.number) for p in packets if p.from_listener == from_listener}:
        if kind not in (Kind.RTS, Kind.CTS):
            counts.sent += 1
            counts.undecided += not (kind == Kind.CHALLENGE and number in responses)
    return counts


def unnumbered_size(packets: Collection[Unnumbered], from_listener: bool) -> int:
    """Return the IP bytes of one direction's unnumbered datagrams. Each counts once, as it was first seen."""
    own = sorted(
        (p for p in packets if p.from_listener == from_listener), key=lambda p: (p.time_ns, p.ip_size)
    )
    return sum({(p.kind, p.number): p.ip_size for p in reversed(own)}.values())


def _by_number(packets: Collection[Unnumbered], kind: int) -> dict[int, Unnumbered]:
    """Return the earliest copy of each packet of this kind, by its number."""
    latest_first = sorted(packets, key=lambda packet: -packet.time_ns)
    return {packet.number: packet for packet in latest_first if packet.kind == kind}


def _requests(asked: dict[int, Unnumbered], answered: dict[int, Unnumbered], earlier_attempts: int) -> Counts:
    """Count the RTS packets. Attempts count from 1, and a CTS repeats the attempt that it answers."""
    shown = asked.keys() | answered.keys()
    sent, first = max(shown, default=0), min(shown, default=1)
    # Before a RETRY no attempt had succeeded. Without one, the first stage may be older than the capture.
    before_capture = 0 if any(cts.verdict == Verdict.RETRY for cts in answered.values()) else first - 1
    before_capture = max(before_capture, min(earlier_attempts, first - 1))
    vanished = sent - before_capture - len(shown)
    return Counts(
        sent=sent,
        lost=vanished,
        lost_before=vanished,
        # An attempt that passed and was not answered may have lost its answer instead.
        undecided=before_capture + len(asked.keys() - answered.keys()),
        missed_by_capture=len(answered.keys() - asked.keys()),
    )


def _answers(
    asked: dict[int, Unnumbered],
    answered: dict[int, Unnumbered],
    client_went_on: bool,
    round_trip_ns: int | None,
) -> Counts:
    """Count the CTS packets.

    An answer was lost if the client asked the same much later. One arrived if the next stage began."""
    verdicts = {cts.verdict for cts in answered.values()}
    if None in verdicts:  # A snap length hid the verdicts.
        return Counts(sent=len(answered), undecided=max(0, len(answered) - 2 * client_went_on))
    lost = 0
    if round_trip_ns is not None:
        last_asked_ns = {cts.verdict: asked[n].time_ns for n, cts in sorted(answered.items()) if n in asked}
        waits_ns = [last_asked_ns.get(cts.verdict, 0) - cts.time_ns for cts in answered.values()]
        lost = sum(wait_ns > _PATIENCE * round_trip_ns for wait_ns in waits_ns)
    retry_arrived = Verdict.RETRY in verdicts and (client_went_on or Verdict.ACCEPT in verdicts)
    accept_arrived = Verdict.ACCEPT in verdicts and client_went_on
    undecided = max(0, len(answered) - lost - retry_arrived - accept_arrived)
    return Counts(sent=len(answered), lost=lost, lost_after=lost, undecided=undecided)
