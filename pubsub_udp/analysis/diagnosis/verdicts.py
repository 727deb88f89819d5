"""Compares the clients' symptoms, and gives one verdict for each incident.

A broker that answers nobody has stalled, so the symptoms of its clients in that time are dropped, unless they
cost messages. The same trouble on the links of most of its clients at once lies in the part of the path that
they share, and becomes one verdict on the broker. Any other symptom becomes a verdict as it is.

Verdicts are ranked by undelivered messages, and then by the delay that they caused."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.diagnosis.symptoms import BUFFERING_ADVICE, format_ns
from pubsub_udp.analysis.diagnosis.thresholds import AFTERMATH_NS, DISTANCE_NS, LONE_SILENCE_NS, SHORTEST_NS
from pubsub_udp.analysis.diagnosis.traffic import BOTH, Period, period_of
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.results import Cause
from pubsub_udp.analysis.stages import client_tables
from pubsub_udp.analysis.stages.client_tables import BIN_NS, ClientBrokerPeriod, Symptom
from pubsub_udp.analysis.wording import quoted
from pubsub_udp.capture.columns import Column
from pubsub_udp.capture.frames import SECOND_NS
from pubsub_udp.text import counted

_FLIGHT_NS: Final = 150_000_000  # A broker's datagrams may pass a distant capture point this much later.
_AT_ONCE_NS: Final = 1_500_000_000
# It takes this many to show a shared fault.
_FEWEST_CLIENTS: Final = {Cause.OUTAGE: 2, Cause.QUEUE: 3, Cause.LOSS: 3}
_BUSY_BINS: Final = 4  # A broker was busy if it sent in this many bins in a row.
_MOST_CLIENTS: Final = 0.8


def give_verdicts(group: Group, output: Collector) -> None:
    activity, presences = (
        group.array(client_tables.BROKER_ACTIVITY),
        sorted(group.rows(client_tables.PRESENCES), key=repr),
    )
    by_broker, clients = defaultdict(list), defaultdict(list)
    for symptom in sorted(
        group.rows(client_tables.SYMPTOMS), key=lambda each: (period_of(each.verdict), repr(each))
    ):
        by_broker[symptom.broker].append(symptom)
    for presence in presences:
        clients[presence.broker].append(presence)
    found = list(_distances(presences))
    for broker, symptoms in by_broker.items():
        found += _at_one_broker(
            symptoms, clients[broker], np.unique(activity["bin"][activity["broker"] == broker])
        )
    found.sort(
        key=lambda each: (-each.verdict.undelivered, -each.harm, each.verdict.start_ns, each.verdict.link)
    )
    for rank, (verdict, *_) in enumerate(found, 1):
        evidence = [each._asdict() for each in verdict.evidence]
        output.write(results.VERDICTS, (), verdict._asdict() | {"evidence": evidence, "rank": rank})


def _at_one_broker(
    symptoms: Sequence[Symptom], clients: Sequence[ClientBrokerPeriod], active: Column
) -> Iterator[Symptom]:
    """Yield the incidents at one broker. `active` are the bins in which it sent anything."""
    stalls = [_restart(each) for each in _together(each for each in symptoms if each.has_restarted)]
    for unanswered in _together(each for each in symptoms if each.verdict.cause == Cause.BROKER_STALL):
        if not (alone := [each for each in unanswered if _is_idle(active, period_of(each.verdict))]):
            yield from (
                _held_by_the_link(each)
                for each in unanswered
                if period_of(each.verdict).ns >= LONE_SILENCE_NS
            )
        elif stall := _stall(alone, active):
            stalls.append(stall)
    yield from stalls
    explained = [period_of(each.verdict).widened(SECOND_NS, AFTERMATH_NS) for each in stalls]
    stays = np.array([period_of(each.verdict) for each in clients], np.int64).reshape(-1, 2)
    for cause in sorted(set(Cause) - {Cause.BROKER_STALL}):
        own = [
            each
            for each in symptoms
            if each.verdict.cause == cause and not each.has_restarted and not _lies_in(each, explained)
        ]
        outages = np.array(
            [period_of(each.verdict) for each in own if cause == Cause.OUTAGE], np.int64
        ).reshape(-1, 2)
        for alike in _begun_together(own):
            period = _median_period(alike)
            # A client whose own outage began earlier could not show this one.
            is_out = (outages[:, 0] < alike[0].verdict.start_ns) & (outages[:, 1] >= period.end_ns)
            is_there = (
                2 * (np.minimum(stays[:, 1], period.end_ns) - np.maximum(stays[:, 0], period.start_ns))
                > period.ns
            )
            yield from _shared(alike, int(is_there.sum() - is_out.sum()), active) or alike


def _begun_together(symptoms: Iterable[Symptom]) -> list[list[Symptom]]:
    """Group the symptoms that began at about the same time. They must be in order of time."""
    found: list[list[Symptom]] = []
    for symptom in symptoms:
        period = period_of(symptom.verdict)
        if not found or period.start_ns - found[-1][-1].verdict.start_ns > _slack_ns(
            symptom.verdict.cause, period
        ):
            found.append([])
        found[-1].append(symptom)
    return found


def _slack_ns(cause: str, period: Period) -> int:
    """Return how far the ends of one shared incident may differ between clients. An outage's are sharp."""
    return _AT_ONCE_NS if cause == Cause.OUTAGE else max(_AT_ONCE_NS, period.ns // 4)


def _together(symptoms: Iterable[Symptom]) -> list[list[Symptom]]:
    """Group the symptoms that overlap in time. They must be in order of time."""
    found: list[list[Symptom]] = []
    end_ns = 0
    for symptom in symptoms:
        if not found or symptom.verdict.start_ns > end_ns:
            found.append([])
        found[-1].append(symptom)
        end_ns = max(end_ns, symptom.verdict.end_ns)
    return found


def _lies_in(symptom: Symptom, periods: Iterable[Period]) -> bool:
    own = period_of(symptom.verdict)
    return not symptom.verdict.undelivered and any(own.overlap_ns(each) >= 0.8 * own.ns for each in periods)


def _is_idle(active: Column, period: Period) -> bool:
    first, end = -(-(period.start_ns + _FLIGHT_NS) // BIN_NS), (period.end_ns - _FLIGHT_NS) // BIN_NS
    return bool(np.searchsorted(active, first) >= np.searchsorted(active, end))


def _as_one(symptoms: Sequence[Symptom], cause: Cause, period: Period, text: str, advice: str) -> Symptom:
    """Return the broker's verdict for what several clients show.

    Its messages are those of the publishers, or else those of the client that has the most.
    """
    worst = max(symptoms, key=lambda each: (each.harm, period_of(each.verdict).ns))
    verdicts = [each.verdict for each in symptoms]
    published = sum(each.verdict.messages for each in symptoms if each.is_publisher)
    directions = {each.direction for each in verdicts}
    verdict = worst.verdict._replace(
        cause=cause.value,
        client=None,
        between_brokers=False,
        direction=None if cause == Cause.BROKER_STALL else directions.pop() if len(directions) == 1 else BOTH,
        start_ns=period.start_ns,
        end_ns=period.end_ns,
        messages=max(published, *(each.messages for each in verdicts)),
        undelivered=sum(each.undelivered for each in verdicts),
        text=text,
        advice=advice,
        capture_next=worst.verdict.capture_next if len(symptoms) == 1 else None,
    )
    return Symptom(verdict, worst.broker, sum(each.harm for each in symptoms))


def _median_period(symptoms: Sequence[Symptom]) -> Period:
    starts, ends = (
        sorted(times) for times in zip(*(period_of(each.verdict) for each in symptoms), strict=True)
    )
    return Period(starts[len(starts) // 2], ends[(len(ends) - 1) // 2])


def _stall(unanswered: Sequence[Symptom], active: Column) -> Symptom | None:
    """Return the broker's stall, or None if it is too short.

    It began between the broker's last datagram to anybody and the first datagram that it left unanswered."""
    asked_ns, end_ns = unanswered[0].verdict.start_ns, _median_period(unanswered).end_ns
    last_bin = active[: np.searchsorted(active, asked_ns // BIN_NS)].max(initial=0)
    since_ns = max(int(last_bin) * BIN_NS, *(each.silent_since_ns or 0 for each in unanswered))
    unsure_ns = max(asked_ns - since_ns, 0)
    # If it had been sending all the time, the end of that is the start of the stall.
    was_busy = np.isin(last_bin - np.arange(_BUSY_BINS + 1), active).all()
    period = Period(
        asked_ns - (min(unsure_ns, AFTERMATH_NS) if was_busy else min(unsure_ns, SECOND_NS) // 2), end_ns
    )
    if period.ns < SHORTEST_NS:
        return None
    text = (
        f"Broker {quoted(unanswered[0].verdict.broker)} answered nobody for"
        f" {format_ns(period.ns)}, although datagrams reached it, on"
        f" {counted(len({each.verdict.link for each in unanswered}), 'link')}. It then caught up."
    )
    advice = (
        "Look on its host for a pause: a stopped or swapped-out process, a blocked disk, or a busy processor."
    )
    return _as_one(unanswered, Cause.BROKER_STALL, period, text, advice)


def _restart(outages: Sequence[Symptom]) -> Symptom:
    period = _median_period(outages)
    text = (
        f"Broker {quoted(outages[0].verdict.broker)} was down for {format_ns(period.ns)},"
        " and came back as a new process."
        f" {counted(len(outages), 'client')} reconnected."
    )
    advice = (
        "If nobody restarted it, read its log for why it ended."
        " With --store it keeps its messages across a restart."
    )
    found = _as_one(outages, Cause.BROKER_STALL, period, text, advice)
    return found._replace(verdict=found.verdict._replace(capture_next=None))


def _held_by_the_link(symptom: Symptom) -> Symptom:
    verdict = symptom.verdict
    text = (
        f"Datagrams of {quoted(verdict.link)} were held up for"
        f" {format_ns(period_of(verdict).ns)} and then arrived together,"
        " while the broker was serving others."
    )
    return symptom._replace(
        verdict=verdict._replace(
            cause=Cause.QUEUE.value, text=text, advice=BUFFERING_ADVICE, capture_next=None
        )
    )


def _shared(alike: Sequence[Symptom], present: int, active: Column) -> list[Symptom]:
    """Merge the symptoms that most clients had at once into one for the broker, and return it with the rest.

    Return an empty list if too few clients share the trouble."""
    cause, period = Cause(alike[0].verdict.cause), _median_period(alike)
    slack_ns = _slack_ns(cause, period)
    at_once = [
        each
        for each in alike
        if each.verdict.client
        and all(abs(a - b) <= slack_ns for a, b in zip(period_of(each.verdict), period, strict=True))
    ]
    if len(at_once) < max(_FEWEST_CLIENTS.get(cause, np.inf), _MOST_CLIENTS * present):
        return []
    shared = set(map(id, at_once))
    broker, others = quoted(alike[0].verdict.broker), [each for each in alike if id(each) not in shared]
    who = f"{len(at_once):,} of its {counted(max(present, len(at_once)), 'client')}"
    if cause == Cause.OUTAGE and _is_idle(active, period.widened(-BIN_NS, -BIN_NS)):
        text = f"Broker {broker} was silent for {format_ns(period.ns)} towards {who} at once."
        found = _as_one(
            at_once, Cause.BROKER_STALL, period, text, "Check that the broker was running, and its own link."
        )
        capture_next = "Its log, or tcpdump on its host, would tell its process from its link."
        return [found._replace(verdict=found.verdict._replace(capture_next=capture_next)), *others]
    example = max(at_once, key=lambda each: each.harm).verdict.text
    text = (
        f"At broker {broker}, {who} had this at once,"
        f" so it lies on the way that they share. For one: {example}"
    )
    return [
        _as_one(at_once, cause, period, text, "Check the broker's own link, and the load on its host."),
        *others,
    ]


def _distances(presences: Sequence[ClientBrokerPeriod]) -> Iterator[Symptom]:
    nearest: dict[str, ClientBrokerPeriod] = {}
    for presence in sorted(
        (each for each in presences if each.flight_ns is not None), key=lambda each: each.flight_ns or 0
    ):
        nearest.setdefault(presence.verdict.link, presence)
    flights_ns = [each.flight_ns or 0 for each in nearest.values()]
    for place, (verdict, broker, _) in enumerate(nearest.values()):
        if len(flights_ns) < 2 or not verdict.messages:
            continue
        flight_ns, others = flights_ns[place], len(flights_ns) - 1
        usual_ns = sum(flights_ns[each + (each >= place)] for each in ((others - 1) // 2, others // 2)) // 2
        if flight_ns - usual_ns >= DISTANCE_NS:
            text = (
                f"{quoted(verdict.link)} is far from its broker: its lowest round trip is"
                f" {format_ns(2 * flight_ns)}, against"
                f" {format_ns(2 * usual_ns)} for the median other client."
                " If both directions are equally long,"
                f" its messages take {format_ns(flight_ns - usual_ns)} more than theirs."
            )
            advice = "Only a shorter path, or a broker nearer to it, can help."
            capture_next = (
                f"Either direction may take anything from 0 to {format_ns(2 * flight_ns)} of that."
                " Only clocks that agree at both ends could show the split."
            )
            verdict = verdict._replace(text=text, advice=advice, capture_next=capture_next)
            yield Symptom(verdict, broker, verdict.messages * (flight_ns - usual_ns) / 1e9)
