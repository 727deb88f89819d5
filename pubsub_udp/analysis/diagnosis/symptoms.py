"""Examines one client's traffic with one broker, and describes each finding as a symptom.

A symptom is a proposed verdict, which `verdicts.py` may merge with those of other clients or drop. The causes
are looked for in this order: silences, outages, queues, loss and a slow subscriber. Each must hide its own
effects from the later searches, or one incident would be reported several times. An outage loses datagrams
and is followed by a backlog, a full queue loses datagrams too, and either delays a subscriber's credit."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Final

import numpy as np

from pubsub_udp.analysis.diagnosis.losses import Loss, find_losses, unexplained_bins
from pubsub_udp.analysis.diagnosis.outages import Outage, find_outages
from pubsub_udp.analysis.diagnosis.queues import Queue, find_queues
from pubsub_udp.analysis.diagnosis.silences import Silence, find_silences
from pubsub_udp.analysis.diagnosis.thresholds import AFTERMATH_NS, CREDIT_WAIT_NS, LONE_SILENCE_NS, LOSS_SHARE
from pubsub_udp.analysis.diagnosis.traffic import SIDES, Period, Traffic, last_used, touches
from pubsub_udp.analysis.results import Cause, ConnectionEvent, Evidence
from pubsub_udp.analysis.stages.client_tables import BIN_NS, Symptom
from pubsub_udp.analysis.wording import duration, quoted, share, were
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import SECOND_NS
from pubsub_udp.text import counted

# Waits for credit that are at most this far apart are one incident.
_LONGEST_RESPITE_NS: Final = 3 * SECOND_NS
_STILL_WAITING_NS: Final = 1_500_000_000  # a slow subscriber gives credit twice a second
# The other direction of a lossy link is named too if it lost this many datagrams.
_FEWEST_LOST_BACK: Final = 3
BUFFERING_ADVICE: Final = (
    "Look for something on that link that buffers, such as a radio handover or a paused tunnel."
)


def format_ns(ns: float) -> str:
    return duration(ns / 1e6)


def symptoms_of(traffic: Traffic, waits: Column, overflows: Sequence[ConnectionEvent]) -> Iterator[Symptom]:
    """Yield the symptoms in one client's traffic with one broker.

    `waits` are its rows of CREDIT_WAITS, and `overflows` are the gaps from a full queue at the broker."""
    silences = [
        each for side in SIDES for each in find_silences(traffic, side) if _may_be_long_enough(traffic, each)
    ]
    yield from (_silence(traffic, each) for each in silences if not each.was_held_by_link)
    yield from _held_up(traffic, [each for each in silences if each.was_held_by_link])
    stopped = [Period(each.since_ns, each.period.end_ns) for each in silences]
    outages = [
        outage
        for outage in find_outages(traffic)
        if not any(2 * outage.period.overlap_ns(each) > outage.period.ns for each in stopped)
    ]
    yield from (_outage(traffic, each) for each in outages)
    stopped += [each.period for each in outages]

    margin_ns = traffic.round_trip_ns + BIN_NS
    explained = [each.widened(margin_ns + 2 * BIN_NS, margin_ns + 2 * BIN_NS) for each in stopped]
    queues = [each for side in SIDES for each in find_queues(traffic, side, explained)]
    for queue in queues:
        if not any(0 <= queue.period.start_ns - each.end_ns < AFTERMATH_NS for each in stopped):
            yield _queue(traffic, queue)

    bins = [
        unexplained_bins(
            traffic,
            side,
            [*explained, *(q.period.widened(BIN_NS, BIN_NS) for q in queues if _hides(traffic, q, side))],
        )
        for side in SIDES
    ]
    losses = sorted(
        (each for side in SIDES for each in find_losses(side, bins[side])), key=lambda e: e.period
    )
    while losses:
        period = losses.pop(0).period
        while losses and losses[0].period.start_ns <= period.end_ns + AFTERMATH_NS:
            period = Period(period.start_ns, max(period.end_ns, losses.pop(0).period.end_ns))
        both = (
            Loss(s, period, bins[s][touches(bins[s]["first_ns"], bins[s]["last_ns"], [period])])
            for s in SIDES
        )
        if lossy := [
            each for each in both if each.lost >= max(_FEWEST_LOST_BACK, LOSS_SHARE / 2 * each.sent)
        ]:
            yield _loss(traffic, lossy)

    explained += [each.period for each in queues]
    yield from _slow_subscriber(traffic, waits, overflows, explained)


def _hides(traffic: Traffic, queue: Queue, side: bool) -> bool:
    """Return whether the queue explains loss in this direction. Without send stamps, it may in either."""
    return queue.side == side or not traffic.is_stamped


def _subject(traffic: Traffic) -> str:
    if traffic.first.are_brokers:
        return f"The link between brokers {traffic.client.name}"
    return f"The link of {quoted(traffic.client.name)}"


def _may_be_long_enough(traffic: Traffic, silence: Silence) -> bool:
    """Return False for a client's short silence.

    A broker's is judged later, from all its clients together."""
    return silence.side or traffic.first.are_brokers or silence.period.ns >= LONE_SILENCE_NS


def _silence(traffic: Traffic, silence: Silence) -> Symptom:
    period, first = silence.period, traffic.first
    messages = traffic.messages(period)
    harm = messages * period.ns / 2e9
    if silence.side or first.are_brokers:
        verdict = traffic.verdict(
            Cause.BROKER_STALL, period, [not silence.side], messages, evidence=silence.evidence
        )
        verdict = verdict._replace(broker=first.listener if silence.side else first.caller)
        if not traffic.is_seen_at_listener and not first.are_brokers:
            verdict = verdict._replace(
                capture_next="A link that held its datagrams back looks the same from here."
                " A capture at the broker would tell."
            )
        broker = traffic.listener if silence.side else first.identity.caller
        return Symptom(verdict, broker, harm, traffic.carries_messages(False), silence.since_ns)
    text = (
        f"{quoted(traffic.client.name)} sent nothing for {format_ns(period.ns)}, not even an acknowledgement."
        " The link lost none of its datagrams, so its process or its host stood still."
    )
    advice = "Look on its host for a pause: a blocking call in its event loop, swapping, or a suspend."
    verdict = traffic.verdict(Cause.OUTAGE, period, SIDES, messages, text, advice, silence.evidence)
    return Symptom(verdict, traffic.listener, harm)


def _held_up(traffic: Traffic, silences: Sequence[Silence]) -> Iterator[Symptom]:
    """Yield an outage for each time that the link held its datagrams, which may show in both directions."""
    told_until_ns = 0
    for _, _, period, evidence, sides in sorted(silences, key=lambda each: each.period):
        if period.start_ns >= told_until_ns:
            told_until_ns, messages = period.end_ns, traffic.messages(period)
            text = (
                f"{_subject(traffic)} held datagrams back for {format_ns(period.ns)}, {traffic.way(sides)},"
                " and then let them go together. Their sender was running."
            )
            verdict = traffic.verdict(Cause.OUTAGE, period, sides, messages, text, BUFFERING_ADVICE, evidence)
            yield Symptom(verdict, traffic.listener, messages * period.ns / 2e9)


def _outage(traffic: Traffic, outage: Outage) -> Symptom:
    period = outage.period
    text = f"{_subject(traffic)} was out for {format_ns(period.ns)}, {traffic.way(outage.sides)}"
    advice = "Check that link: its signal, modem, firewall and NAT."
    if outage.is_open:
        text += ", and is not seen to come back."
        advice = "Check that link, and that the process at its far end still runs."
    elif outage.has_client_restarted:
        text += ". A new run of the process then connected, so the old one may have crashed."
        advice = "Check why that process ended without closing its connection."
    else:
        text += ". It then reconnected." if outage.reconnections else ". Its connection survived."
    capture_next = None
    if not traffic.is_seen_at_listener and not outage.is_direction_known:
        capture_next = "A broker that was down looks the same from here. A capture at the broker would tell."
    elif not outage.is_direction_known:
        capture_next = (
            "This capture cannot show whether the broker's datagrams still arrived."
            " One at the other end would."
        )
    messages = traffic.messages(period)
    verdict = traffic.verdict(
        Cause.OUTAGE, period, outage.sides, messages, text, advice, outage.evidence, capture_next
    )
    return Symptom(
        verdict,
        traffic.listener,
        messages * period.ns / 2e9,
        traffic.carries_messages(False),
        has_restarted=outage.has_broker_restarted,
        is_open=outage.is_open,
        has_crashed=outage.has_client_restarted,
    )


def _queue(traffic: Traffic, queue: Queue) -> Symptom:
    side, period, bins = queue
    peak = int(bins["most_queue_ns"].argmax())
    text = (
        f"{_subject(traffic)} had a queue for {format_ns(period.ns)}, {traffic.way([side])}."
        f" Datagrams took up to {format_ns(bins['most_queue_ns'][peak])} longer than the"
        f" {format_ns(traffic.flight_ns or 0)} of an empty link."
    )
    if lost := int(traffic.bins_in(side, period)["lost"].sum()):
        text += f" {counted(lost, 'datagram')} {were(lost)} lost from it."
    advice = "That link carried less than it was offered. Send less, batch more, or find what else uses it."
    if not traffic.carries_messages(side):
        text += " That direction carries only ACKs, so it delayed messages only where it slowed their sender."
        advice = "Find what else fills that direction of the link."
    capture_next = None
    if not traffic.is_stamped and not (traffic.is_seen_at_client and traffic.is_seen_at_listener):
        capture_next = "Without send stamps the direction is a guess. Captures from both ends would show it."
    evidence = [*traffic.evidence("it has built up", bins, 0), *traffic.evidence("its peak", bins, peak)]
    # A capture behind the queue shows its datagrams late, by as long as they waited in it.
    is_behind = traffic.is_seen_at_client if side else traffic.is_seen_at_listener
    last_ns = period.end_ns
    if is_behind and period.end_ns - bins["last_ns"][-1] < BIN_NS:
        last_ns -= int(bins["least_queue_ns"][-1])
    messages = traffic.messages(Period(period.start_ns, last_ns), [side])
    verdict = traffic.verdict(Cause.QUEUE, period, [side], messages, text, advice, evidence, capture_next)
    return Symptom(verdict, traffic.listener, messages * float(bins["least_queue_ns"].mean()) / 1e9)


def _loss(traffic: Traffic, losses: Sequence[Loss]) -> Symptom:
    period, sides = losses[0].period, [each.side for each in losses]
    counts = " and ".join(
        f"{each.lost:,} of {counted(each.sent, 'datagram')}"
        f" ({share(each.lost, each.sent)}) {traffic.way([each.side])}"
        for each in losses
    )
    text = f"{_subject(traffic)} lost {counts}."
    messages = traffic.messages(period.widened(SECOND_NS, BIN_NS), sides, "resent")
    advice = "Check that link's signal or errors. --repair max hides most loss, for more bytes."
    if not any(map(traffic.carries_messages, sides)):
        text += " Those were only ACKs and heartbeats, so messages were hardly delayed."
        advice = "Check that link's signal or errors."
    evidence = []
    for each in losses:
        is_unseen = (lossy := each.bins[each.bins["lost"] > 0])["seen"][0] < lossy["sent"][0]
        what = f"{'the next after a loss' if is_unseen else 'one that was lost'} {traffic.way([each.side])}"
        evidence += traffic.evidence(what, lossy, 0, "failure_frame")
    verdict = traffic.verdict(Cause.LOSS, period, sides, messages, text, advice, evidence)
    return Symptom(verdict, traffic.listener, messages * (traffic.round_trip_ns + 10**7) / 1e9)


def _slow_subscriber(
    traffic: Traffic, waits: Column, overflows: Sequence[ConnectionEvent], explained: Iterable[Period]
) -> Iterator[Symptom]:
    """Yield a symptom for each series of waits for credit.

    A wait counts if the link worked for most of it."""
    explained = [each.widened(0, SECOND_NS) for each in explained]
    waits = np.sort(waits, order=["start_ns", "end_ns"])
    middle_ns = waits["start_ns"] + (waits["end_ns"] - waits["start_ns"]) // 2
    counts = ~touches(middle_ns, middle_ns, explained)
    breaks = np.flatnonzero(
        waits["start_ns"][1:] - np.maximum.accumulate(waits["end_ns"])[:-1] > _LONGEST_RESPITE_NS
    )
    for start, end in pairwise([0, *(breaks + 1).tolist(), len(waits)]):
        own = waits[start:end][counts[start:end]]
        if (own["end_ns"] - own["start_ns"]).sum() < CREDIT_WAIT_NS:
            continue
        period, oldest_ns = (
            Period(int(own["start_ns"][0]), int(own["end_ns"].max())),
            int(own["age_ns"].max()),
        )
        text = (
            f"{quoted(traffic.client.name)} took its messages more slowly than they came."
            " It had no room for more, so for"
            f" {format_ns(period.ns)} they waited in the broker, for up to {format_ns(oldest_ns)}."
        )
        advice = "Make its handler faster, or narrow its subscription. Its link is not the cause."
        files, credits = traffic.client.files, own[own["frame"] > 0]
        evidence = [
            Evidence(what, files[flow], frame)
            for what, (flow, frame) in zip(
                ("a late CREDIT", "its last late CREDIT"),
                dict.fromkeys(credits[[0, -1][: len(credits)]][["flow", "frame"]].tolist()),
                strict=False,
            )
        ]
        dropped = [
            each for each in overflows if 0 <= each.time_ns - period.start_ns <= period.ns + AFTERMATH_NS
        ]
        evidence += [Evidence("the broker reports a gap", each.file, each.frame) for each in dropped[:1]]
        published = Period(period.start_ns - BIN_NS, period.end_ns - int(own["age_ns"][-1]) + 2 * BIN_NS)
        messages = traffic.messages(published, [True])
        verdict = traffic.verdict(Cause.SLOW_SUBSCRIBER, period, [], messages, text, advice, evidence)
        is_open = (
            last_used(traffic.connections).closed_ns or traffic.end_ns
        ) - period.end_ns <= _STILL_WAITING_NS
        yield Symptom(verdict, traffic.listener, messages * oldest_ns / 2e9, is_open=is_open)
