"""A plan says what a load test sends. Every process works out the same messages from it.

Messages are numbered from 0 and dealt to the publishers in turn, and each deals its own to the topics. So a
number says which stream a message belongs to, and which message is due before it.
"""

from typing import NamedTuple


class Plan(NamedTuple):
    root: str  # of this run's topics
    is_classic: bool
    messages: int
    size: int
    publishers: int
    subscribers: int
    topics: int
    rate: float | None
    overflow: str

    def topic_names(self) -> list[str]:
        return [f"{self.root}/{number}" for number in range(1, self.topics + 1)]
