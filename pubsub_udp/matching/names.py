"""Checks that a topic name, a pattern or a node's name is valid."""

from collections.abc import Sequence
from random import Random
from typing import Final

from pubsub_udp.errors import InvalidArgument

MAX_NAME_BYTES: Final = 255
ONE_LEVEL: Final = "+"
ALL_LEVELS: Final = "#"
SHARE_PREFIX: Final = "$share/"
SESSION_PREFIX: Final = "$mqtt/"  # Each of these topics holds the record of one MQTT session.


def check_name(name: str, what: str) -> None:
    if not isinstance(name, str):
        raise InvalidArgument(f"a {what} must be a str, not {type(name).__name__}")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(f"the {what} {name!r} is not valid UTF-8") from None
    if not size:
        raise InvalidArgument(f"a {what} cannot be empty")
    if size > MAX_NAME_BYTES:
        raise InvalidArgument(f"the {what} {name[:20]!r}... has {size} bytes; the limit is {MAX_NAME_BYTES}")
    if "\0" in name:
        raise InvalidArgument(f"the {what} {name!r} contains a NUL")


def check_classic_topic(topic: str) -> None:
    """Check a classic topic. That dialect has no patterns, so `C#` is a name like any other there."""
    check_name(topic, "topic")
    if topic.startswith("$"):
        raise InvalidArgument(f"the topic {topic!r} starts with '$', which marks the broker's own topics")


def check_topic(topic: str) -> None:
    """Check a topic that a client creates or publishes on."""
    check_classic_topic(topic)
    if has_wildcard(topic):
        raise InvalidArgument(f"the topic {topic!r} contains '+' or '#', which are for subscribing")


def check_pattern(pattern: str) -> None:
    check_name(pattern, "pattern")
    column = 1
    levels = pattern.split("/")
    for position, level in enumerate(levels, 1):
        if len(level) > 1 and has_wildcard(level):
            offset = next(at for at, letter in enumerate(level) if has_wildcard(letter))
            problem = f"{level[offset]!r} at column {column + offset} must be a whole level"
            raise InvalidArgument(f"bad pattern {pattern!r}: {problem}")
        if level == ALL_LEVELS and position < len(levels):
            raise InvalidArgument(f"bad pattern {pattern!r}: '#' at column {column} must be the last level")
        column += len(level) + 1


def has_wildcard(pattern: str) -> bool:
    return ONE_LEVEL in pattern or ALL_LEVELS in pattern


def spans_owners(pattern: str) -> bool:
    """Return whether matching messages can come from any member of a ring, and not just one topic's owner."""
    return has_wildcard(pattern) or pattern.startswith("$")


def check_group(name: str) -> None:
    check_name(name, "group name")
    if has_wildcard(name) or "/" in name:
        raise InvalidArgument(f"the group name {name!r} contains '/', '+' or '#'")


def split_shared(pattern: str) -> tuple[str | None, str]:
    """Return the name and the pattern in `$share/NAME/PATTERN`. Any other pattern has no name."""
    if not pattern.startswith(SHARE_PREFIX):
        return None, pattern
    group, _, rest = pattern.removeprefix(SHARE_PREFIX).partition("/")
    if not group or not rest:
        raise InvalidArgument(f"bad pattern {pattern!r}: write {SHARE_PREFIX}NAME/PATTERN")
    return group, rest


def new_client_name(allowed: Sequence[str], random: Random) -> str:
    """Return a name for a client that has chosen none, among those that its key allows."""
    template = allowed[0] if allowed and "*" not in allowed else "client-*"
    return template.replace("*", f"{random.getrandbits(48):012x}")


def check_command(name: str) -> None:
    check_name(name, "command name")
    if name.startswith("$"):
        raise InvalidArgument(f"the command {name!r} starts with '$', which marks the broker's own commands")
