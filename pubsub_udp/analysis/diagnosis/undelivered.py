"""Counts the messages that a subscriber lacks, and charges each to the incident that cost it."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Final

from pubsub_udp.analysis.diagnosis.traffic import period_of
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.results import Cause, ConnectionEvent
from pubsub_udp.analysis.stages import client_tables
from pubsub_udp.analysis.stages.client_tables import Connection, Skipped, Symptom, Unsent
from pubsub_udp.analysis.stages.message_tables import Outcomes
from pubsub_udp.capture.frames import SECOND_NS

_MAY_LOSE_MESSAGES: Final = (Cause.OUTAGE, Cause.SLOW_SUBSCRIBER, Cause.QUEUE)
# A broker reports a gap within this time of the incident that caused it.
_GAP_TOLD_WITHIN_NS: Final = 5 * SECOND_NS


def count_messages(
    group: Group, symptoms: Sequence[Symptom], events: Sequence[ConnectionEvent], last: Connection
) -> tuple[Outcomes, list[Symptom]]:
    """Return the client's counts, and its symptoms with theirs. `last` is its latest connection."""
    outcomes = Outcomes(*map(sum, zip(Outcomes(), *group.rows(client_tables.CLIENT_OUTCOMES), strict=True)))
    lacking = _charge_gaps(symptoms, events)
    skipped = _charge_skipped(symptoms, group.rows(client_tables.SKIPPED))
    lacking = [told + untold for told, untold in zip(lacking, skipped, strict=True)]
    never_sent = sum(skipped)
    unanswered = max(outcomes.undelivered - sum(each.missed or 0 for each in events), 0)
    if unended := [
        n for n, each in enumerate(symptoms) if each.is_open and each.verdict.end_ns >= last.first_ns
    ]:
        behind = sum(_before_leaving(each, last.closed_ns) for each in group.rows(client_tables.UNSENT))
        lacking[unended[-1]] += unanswered + behind
        never_sent, outcomes = never_sent + behind, outcomes._replace(under_way=0)
    elif crashes := [n for n, each in enumerate(symptoms) if each.has_crashed]:
        lacking[crashes[-1]] += max(unanswered - outcomes.under_way, 0)
    return outcomes._replace(undelivered=outcomes.undelivered + never_sent), list(
        map(_with_undelivered, symptoms, lacking)
    )


def _charge_gaps(symptoms: Sequence[Symptom], events: Sequence[ConnectionEvent]) -> list[int]:
    """Return how many messages each symptom cost, by the gaps that the broker reported during or after it."""
    lacking = [0] * len(symptoms)
    periods = {
        place: period_of(each.verdict).widened(SECOND_NS, _GAP_TOLD_WITHIN_NS)
        for place, each in enumerate(symptoms)
        if each.verdict.cause in _MAY_LOSE_MESSAGES
    }
    for event in events:
        if event.missed and (
            places := [p for p, (start, end) in periods.items() if start <= event.time_ns <= end]
        ):
            lacking[places[-1]] += event.missed
    return lacking


def _charge_skipped(symptoms: Sequence[Symptom], skipped: Sequence[Skipped]) -> list[int]:
    """Return how many messages each crash cost. The restarted client gets neither those nor a gap."""
    lacking = [0] * len(symptoms)
    crashes = [place for place, each in enumerate(symptoms) if each.has_crashed]
    starts_ns = [symptoms[place].verdict.start_ns for place in crashes]
    for messages, time_ns in skipped:
        if before := bisect_right(starts_ns, time_ns):
            place = crashes[before - 1]
            lacking[place] += (
                messages if time_ns <= symptoms[place].verdict.end_ns + _GAP_TOLD_WITHIN_NS else 0
            )
    return lacking


def _before_leaving(unsent: Unsent, closed_ns: int | None) -> int:
    """Return how many unsent messages were published before the close, as estimated from the topic's rate."""
    later_ns = 0 if closed_ns is None else max(unsent.last_ns - closed_ns, 0)
    return max(unsent.messages - round(unsent.rate * later_ns), 0)


def _with_undelivered(symptom: Symptom, undelivered: int) -> Symptom:
    """Add the undelivered messages to the verdict. If a slow subscriber missed any, only those count."""
    verdict = symptom.verdict
    late = 0 if undelivered and verdict.cause == Cause.SLOW_SUBSCRIBER else verdict.messages
    return symptom._replace(verdict=verdict._replace(messages=late + undelivered, undelivered=undelivered))
