"""A broker's routing decisions, noted only while somebody watches."""

from typing import Any


class Trace:
    def __init__(self) -> None:
        self.watchers = 0
        self.events: list[dict[str, Any]] = []

    def note(self, action: str, what: str, topic: str, **details: object) -> None:
        if self.watchers:
            given = {key: value for key, value in details.items() if value not in (None, "")}
            self.events.append({"action": action, "what": what, "topic": topic, **given})
