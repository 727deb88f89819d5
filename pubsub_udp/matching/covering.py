"""Decides whether a pattern matches a topic, and whether it covers another pattern."""

from pubsub_udp.matching.names import ALL_LEVELS, ONE_LEVEL

_WILDCARDS = (ONE_LEVEL, ALL_LEVELS)


def pattern_matches(pattern: str, topic: str) -> bool:
    # A classic topic may have a level that reads like a wildcard, and is none.
    return pattern_covers(pattern, topic.replace(ALL_LEVELS, "\0").replace(ONE_LEVEL, "\0"))


def pattern_covers(wide: str, narrow: str) -> bool:
    """Return whether `wide` matches every topic that `narrow` matches."""
    ours, theirs = _levels(wide), _levels(narrow)
    if ours[0] in _WILDCARDS and narrow.startswith("$"):
        return False
    for position, level in enumerate(ours):
        if level == ALL_LEVELS:
            return True
        if (
            position == len(theirs)
            or theirs[position] == ALL_LEVELS
            or level not in (ONE_LEVEL, theirs[position])
        ):
            return False
    return len(ours) == len(theirs)


def _levels(pattern: str) -> list[str]:
    # Every topic has a first level, so "#" and "+/#" are one pattern.
    return [ONE_LEVEL, ALL_LEVELS] if pattern == ALL_LEVELS else pattern.split("/")
