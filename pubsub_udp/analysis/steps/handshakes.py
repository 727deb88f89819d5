"""Judges the datagrams outside the numbering. No ACK counts them, so only an answer proves an arrival."""

from collections.abc import Collection

from pubsub_udp.analysis.steps.loss import Counts
from pubsub_udp.analysis.steps.tables import Unnumbered
from pubsub_udp.wire.handshake import Verdict
from pubsub_udp.wire.header import Kind


def count_unnumbered(packets: Collection[Unnumbered], from_listener: bool, client_went_on: bool) -> Counts:
    """`client_went_on` says that the client sent numbered datagrams, so an ACCEPT reached it."""
    counts = _answers(packets, client_went_on) if from_listener else _requests(packets)
    for kind, number in {(p.kind, p.number) for p in packets if p.from_listener == from_listener}:
        if kind not in (Kind.RTS, Kind.CTS):
            counts.sent += 1
            counts.undecided += not (kind == Kind.CHALLENGE and number in _numbers(packets, Kind.RESPONSE))
    return counts


def _numbers(packets: Collection[Unnumbered], kind: int) -> set[int]:
    return {packet.number for packet in packets if packet.kind == kind}


def _requests(packets: Collection[Unnumbered]) -> Counts:
    """Attempts count from 1, and a CTS repeats the attempt that it answers."""
    asked, answered = _numbers(packets, Kind.RTS), _numbers(packets, Kind.CTS)
    sent = max(asked | answered, default=0)
    first = min(asked | answered, default=1)
    vanished = sent - first + 1 - len(asked | answered)
    return Counts(
        sent=sent,
        lost=vanished,
        lost_before=vanished,
        # Earlier attempts may be older than the capture, and an unanswered one may have lost its answer.
        undecided=first - 1 + len(asked - answered),
        missed_by_capture=len(answered - asked),
    )


def _answers(packets: Collection[Unnumbered], client_went_on: bool) -> Counts:
    """Of the answers in each stage, one arrived if the next stage began."""
    verdicts = {packet.verdict for packet in packets if packet.kind == Kind.CTS}
    sent = len(_numbers(packets, Kind.CTS))
    retry_arrived = Verdict.RETRY in verdicts and (client_went_on or Verdict.ACCEPT in verdicts)
    accept_arrived = client_went_on and Verdict.ACCEPT in verdicts
    if verdicts == {None} and client_went_on:  # a snap length hid the verdicts
        return Counts(sent=sent, undecided=max(0, sent - 2))
    return Counts(sent=sent, undecided=max(0, sent - retry_arrived - accept_arrived))
