"""Refuses a member's record that can be read, but that no sound broker sends."""

from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.matching.filter_syntax import parse_written_filter
from pubsub_udp.matching.names import SESSION_PREFIX, check_pattern, check_topic
from pubsub_udp.wire.copies import Amendment, Copy, ReplicaReport, State
from pubsub_udp.wire.header import MAX_NICE, MIN_NICE
from pubsub_udp.wire.ring import MAX_COUNT, Ballot, BallotStep, View, decode_view


def require(condition: object, problem: str) -> None:
    if not condition:
        raise MalformedPacket(problem)


def check_ballot(ballot: Ballot, view: View | None) -> None:
    _check_counts(ballot.round)
    if view and ballot.epoch == view.epoch and (ballot.view or ballot.step == BallotStep.ACCEPT):
        require(
            decode_view(ballot.view)[:2] == (view.ring, view.epoch + 1), "a BALLOT is not for the next view"
        )


def check_report(report: ReplicaReport) -> None:
    try:
        for position in report.holdings:
            if not position.topic.startswith(SESSION_PREFIX):
                check_topic(position.topic)
            require(position.log, "a holding is of no log")
        for subscription in report.enrolments:
            require(subscription.patterns, "a subscription has no pattern")
            parse_written_filter(subscription.where)
            for pattern in subscription.patterns:
                check_pattern(pattern)
    except InvalidArgument as error:
        raise MalformedPacket(str(error)) from None


def check_copy(copy: Copy) -> None:
    _check_counts(copy.version, copy.start)
    require(MIN_NICE <= copy.nice <= MAX_NICE, "a COPY's nice is out of range")


def check_change(change: Amendment | State) -> None:
    head = change.head
    _check_counts(change.version, head.start, head.history_start, *(each.offset for each in change.places))
    if isinstance(change, State):
        require(head.log, "a STATE is of no log")
        _check_counts(change.end, change.addressed_end, change.common, *map(max, change.eras))


def _check_counts(*counts: int) -> None:
    require(max(counts) < MAX_COUNT, "a count is out of range")
