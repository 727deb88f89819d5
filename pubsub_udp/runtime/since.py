"""Turns the `since` of a subscription into an age, since a client and its broker share no clock."""

from datetime import UTC, datetime, timedelta

from pubsub_udp.arguments import shown
from pubsub_udp.errors import InvalidArgument


def seconds_before_now(since: object, history: int) -> float:
    """Return how long ago that is. A `datetime` without a time zone is local time, as elsewhere in Python."""
    if history:
        raise InvalidArgument("a subscription starts with history or from a time, so give only one of them")
    if isinstance(since, datetime):
        try:
            since = datetime.now(UTC) - since.astimezone(UTC)
        except (OverflowError, ValueError):
            raise InvalidArgument(f"since is out of range: {since}") from None
    if not isinstance(since, timedelta):
        raise InvalidArgument(f"since must be a datetime, or a timedelta before now, not {shown(since)}")
    if since < timedelta(0):
        raise InvalidArgument(f"since must be in the past, and it is {-since} from now")
    return min(since, timedelta(days=365_000)).total_seconds()
