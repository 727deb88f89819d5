"""Checks the keywords of `subscribe` that concern groups and acknowledgement."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Final

from pubsub_udp.arguments import check_number, shown
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.covering import pattern_matches
from pubsub_udp.matching.names import check_group, check_topic, split_shared
from pubsub_udp.wire.control import Join, Subscribe

DEFAULT_MAX_UNACKED: Final = 1000
DEFAULT_ACK_TIMEOUT: Final = 30.0
DEFAULT_MAX_DELIVERIES: Final = 5
MOST_UNACKED: Final = 100_000
MOST_DELIVERIES: Final = 1_000_000
LONGEST_TIMEOUT_MS: Final = 0xFFFF_FFFF  # 49 days


@dataclass(frozen=True)
class GroupOptions:
    group: str | None = None
    ack: str = "auto"
    order: str | None = None
    max_unacked: int = DEFAULT_MAX_UNACKED
    ack_timeout: float = DEFAULT_ACK_TIMEOUT
    dead_letter: str | None = None
    max_deliveries: int | None = None

    @property
    def needs_group(self) -> bool:
        return self.group is not None or self.ack == "manual"

    def with_shared(self, patterns: Sequence[str]) -> tuple["GroupOptions", list[str]]:
        """Move the name in `$share/NAME/PATTERN` from the patterns to the options."""
        groups, stripped = set[str | None](), []
        for pattern in patterns:
            group, rest = split_shared(pattern) if isinstance(pattern, str) else (None, pattern)
            groups.add(group or (self.group if isinstance(self.group, str) else None))
            stripped.append(rest)
        if stripped == list(patterns):
            return self, stripped
        if len(groups) > 1 or self.group not in (None, *groups):
            raise InvalidArgument("all patterns of a subscription must name the same group")
        return replace(self, group=groups.pop()), stripped

    def join_for(self, request: Subscribe) -> Join | None:
        """Check the options, and return the request that joins the group, or None if there is none."""
        if self.ack not in ("auto", "manual"):
            raise InvalidArgument(f"ack must be 'auto' or 'manual', not {shown(self.ack)}")
        if not self.needs_group:
            if given := [name for name, value in vars(self).items() if value != getattr(NO_GROUP, name)]:
                raise InvalidArgument(f"{given[0]} needs a group (--group, group=) or ack='manual'")
            return None
        if self.group is not None:
            check_group(self.group)
        if self.order not in (None, "topic"):
            raise InvalidArgument(f"order must be 'topic' or None, not {shown(self.order)}")
        _check_count("max_unacked", self.max_unacked, MOST_UNACKED)
        check_number("ack_timeout", self.ack_timeout)
        if self.ack_timeout <= 0:
            raise InvalidArgument(f"ack_timeout must be above 0 seconds, not {self.ack_timeout}")
        timeout_ms = ceil(min(self.ack_timeout * 1000, LONGEST_TIMEOUT_MS))
        join = Join(request, self.group or "", self.order == "topic", self.max_unacked, timeout_ms)
        return join._replace(dead_letter=self.dead_letter or "", max_deliveries=self._tries(request.patterns))

    def _tries(self, patterns: Sequence[str]) -> int:
        if self.dead_letter is None:
            if self.max_deliveries is not None:
                raise InvalidArgument("max_deliveries needs a topic for the messages that fail: dead_letter=")
            return 0
        check_topic(self.dead_letter)
        if any(pattern_matches(pattern, self.dead_letter) for pattern in patterns):
            raise InvalidArgument(
                f"the subscription includes its own dead-letter topic {self.dead_letter!r},"
                " so a failing message would come back for ever"
            )
        tries = DEFAULT_MAX_DELIVERIES if self.max_deliveries is None else self.max_deliveries
        _check_count("max_deliveries", tries, MOST_DELIVERIES)
        return tries


NO_GROUP: Final = GroupOptions()


def _check_count(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise InvalidArgument(f"{name} must be a whole number from 1 to {most:,}, not {shown(value)}")
