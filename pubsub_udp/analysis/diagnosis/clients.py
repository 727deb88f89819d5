"""Examines one client across all its connections, and writes its rows of the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.diagnosis.link_series import timeline_of
from pubsub_udp.analysis.diagnosis.symptoms import symptoms_of
from pubsub_udp.analysis.diagnosis.thresholds import CREDIT_WAIT_NS
from pubsub_udp.analysis.diagnosis.traffic import BOTH, SIDES, Client, Period, Traffic, last_used, period_of
from pubsub_udp.analysis.diagnosis.undelivered import count_messages
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import NEVER
from pubsub_udp.analysis.results import Cause, Verdict
from pubsub_udp.analysis.stages import client_tables
from pubsub_udp.analysis.stages.client_tables import BIN_NS, ClientBrokerPeriod, Connection, Symptom
from pubsub_udp.analysis.stages.events import with_reconnections
from pubsub_udp.analysis.stages.message_tables import Outcomes
from pubsub_udp.capture.frames import SECOND_NS

_DRAINED_NS: Final = 5 * SECOND_NS  # A queue may take this long to drain after the last datagram got into it.
_FEWEST_UNSENT: Final = 3  # Fewer messages may just have been passing through the broker.


def examine_client(group: Group, output: Collector) -> None:
    connections = sorted(
        group.rows(client_tables.CLIENT_CONNECTIONS), key=lambda each: (each.first_ns, each.id)
    )
    if not connections:  # They all lie outside the window.
        return
    name = _name(connections)
    events = [
        each._replace(client=None if connections[0].are_brokers else name)
        for each in with_reconnections(group.rows(client_tables.CLIENT_EVENTS), connections)
        if group.timeline.holds_one(each.time_ns)
    ]
    output.write(results.EVENTS, (), *(each._asdict() for each in events))

    files = dict(group.rows(client_tables.CLIENT_FILES))
    client = Client(name, connections, files, np.sort(group.array(client_tables.MESSAGE_BINS), order="bin"))
    bins, waits = group.columns(client_tables.CLIENT_BINS), group.array(client_tables.CREDIT_WAITS)
    unsent = group.rows(client_tables.UNSENT)
    if not any(each.messages >= _FEWEST_UNSENT and each.span_ns >= CREDIT_WAIT_NS for each in unsent):
        waits = waits[~waits["is_open"]]
    overflows = [each for each in events if each.reason == "overflow"]
    symptoms: list[Symptom] = []
    listeners = sorted({each.identity.listener for each in connections})
    by_broker = {each: Traffic(client, each, bins[bins["listener"] == each]) for each in listeners}
    for listener, traffic in by_broker.items():
        symptoms += symptoms_of(traffic, waits[waits["listener"] == listener], overflows)
        output.write(client_tables.PRESENCES, (0,), *_presence(traffic))
    queues = [each.verdict for each in symptoms if each.verdict.cause == Cause.QUEUE]
    symptoms = [each for each in symptoms if not _is_side_effect(each, queues, by_broker)]
    symptoms = sorted(
        _joined(symptoms) if len(by_broker) > 1 else symptoms, key=lambda each: period_of(each.verdict)
    )

    outcomes, symptoms = count_messages(group, symptoms, events, last_used(connections))
    output.write(client_tables.SYMPTOMS, (0,), *symptoms)
    if any(outcomes):
        output.write(results.SUBSCRIBERS, (), _subscriber(group, client, outcomes))
    if group.timeline.for_plots and len(bins):
        worst = sorted(symptoms, key=lambda each: -each.harm)
        output.write(
            results.TIMELINES, (), timeline_of(client, bins, [period_of(each.verdict) for each in worst])
        )


def _name(connections: Sequence[Connection]) -> str:
    if connections[0].are_brokers:
        return f"{connections[-1].caller} and {connections[-1].listener}"
    return next((each.client for each in connections if each.client), connections[0].caller)


def _presence(traffic: Traffic) -> Iterator[ClientBrokerPeriod]:
    if traffic.first.are_brokers or not len(traffic.bins[False]):
        return
    last = traffic.connections[-1]
    period = Period(traffic.first.first_ns, last.closed_ns or traffic.end_ns)
    messages = traffic.messages(period.widened(3600 * SECOND_NS, BIN_NS))
    timed = traffic.bins[False]
    evidence = traffic.evidence("one of its fastest datagrams", timed, int(timed["least_delay_ns"].argmin()))
    verdict = traffic.verdict(Cause.DISTANCE, period, [False, True], messages, evidence=evidence)
    yield ClientBrokerPeriod(verdict, traffic.listener, traffic.flight_ns)


def _is_side_effect(symptom: Symptom, queues: Sequence[Verdict], by_broker: Mapping[int, Traffic]) -> bool:
    """Return whether the client's other traffic explains what looks like an outage or like loss."""
    verdict, period = symptom.verdict, period_of(symptom.verdict)
    if verdict.cause not in (Cause.OUTAGE, Cause.LOSS) or symptom.has_restarted:
        return False
    # A full queue drops all that comes, until it has drained.
    if verdict.direction != BOTH and any(
        queue.direction == verdict.direction
        and queue.start_ns < period.start_ns
        and period.end_ns <= queue.end_ns + _DRAINED_NS
        for queue in queues
    ):
        return True
    # A ring's client has connections that carry nothing, and it may drop those without a CLOSE.
    own, middle = by_broker[symptom.broker], period.widened(-period.ns // 4, -period.ns // 4)
    is_idle = verdict.cause == Cause.OUTAGE and not any(own.connection_at(period.start_ns).payloads)
    return is_idle and any(
        all((other.bins_in(side, middle)["first_arrival_ns"] != NEVER).any() for side in SIDES)
        for other in by_broker.values()
        if other is not own
    )


def _joined(symptoms: Sequence[Symptom]) -> list[Symptom]:
    """Keep only the longest of overlapping symptoms that have one cause, at different brokers.

    A client of a ring has traffic with each member, and one fault of its link shows in all of them."""
    kept: list[Symptom] = []
    for symptom in sorted(symptoms, key=lambda each: (-period_of(each.verdict).ns, each.broker)):
        verdict = symptom.verdict
        is_own = verdict.cause != Cause.BROKER_STALL and not symptom.has_restarted
        if not is_own or not any(
            other.broker != symptom.broker
            and other.verdict.cause == verdict.cause
            and period_of(other.verdict).overlap_ns(period_of(verdict)) > 0
            for other in kept
        ):
            kept.append(symptom)
    return kept


def _subscriber(group: Group, client: Client, outcomes: Outcomes) -> dict[str, Any]:
    flights_ns = [each.flight_ns for each in client.connections if each.flight_ns is not None]
    return {
        "client": client.name,
        "delivered": outcomes.delivered,
        "undelivered": None
        if outcomes.in_doubt > outcomes.under_way
        else max(outcomes.undelivered - outcomes.under_way, 0),
        "under_way": outcomes.under_way,
        "connections": len(client.connections),
        "latency_ms": Histogram.from_rows(group.array(client_tables.CLIENT_LATENCIES)).summary_ms(),
        "lowest_rtt_ms": 2 * min(flights_ns) / 1e6 if flights_ns else None,
    }
