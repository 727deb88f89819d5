"""Defines the states that a TOPIC record, or the head of a log, can give for its topic."""

from enum import IntEnum
from typing import Final


class TopicState(IntEnum):
    """Earlier releases read this byte as a flag, and so take every value but 0 for CREATED."""

    DROPPED = 0
    CREATED = 1  # on purpose
    PUBLISHED = 2  # made by use, and published on, advertised or named in a will
    SUBSCRIBED = 3  # made by use, and only ever subscribed to
    # The rest occur only in TOPIC records.
    EXPIRED = 4  # the sender has removed it after the grace period
    EVICTED = 5  # the sender has removed it to make room
    IN_USE = 6  # a broker has objected to its removal


_MADE_BY_USE: Final = (TopicState.PUBLISHED, TopicState.SUBSCRIBED)


def origin_of(state: int) -> TopicState:
    """Return how an existing topic was made. Of two origins, the lower keeps a topic longer."""
    return TopicState(state) if state in _MADE_BY_USE else TopicState.CREATED
