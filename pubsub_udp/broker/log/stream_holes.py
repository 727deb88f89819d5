"""Stores which messages of a stream were skipped when its publisher came from another broker of a network.

That broker may bring them days later. By then they are behind the stream's cursor and cannot be delivered in
order, and only this record tells them from repeats. It takes three rows among the cursors of the topic's log.
"""

from typing import Final, NamedTuple

from pubsub_udp.broker.log.state import LogState

_MASKS: Final = (1 << 62, 2 << 62, 3 << 62)  # These turn a stream's id into the keys of its rows.


class Hole(NamedTuple):
    first: int
    last: int
    next_origin: int  # the broker whose batch came after it


class StreamHoles:
    def __init__(self, state: LogState) -> None:
        self._state = state

    def get(self, topic: str, stream: int) -> Hole | None:
        open_log = self._state.open_logs.get(topic)
        cursors = open_log.log.cursors if open_log else {}
        values = [cursors[stream ^ mask] for mask in _MASKS if stream ^ mask in cursors]
        return Hole(*values) if len(values) == len(_MASKS) else None

    def add(self, topic: str, stream: int, first: int, last: int, next_origin: int) -> None:
        """Record a hole. It is merged with an earlier one, which may report a repeat but hides no loss."""
        if open_log := self._state.open_logs.get(topic):
            earlier = self.get(topic, stream) or Hole(first, last, next_origin)
            hole = Hole(earlier.first, last, next_origin if earlier.next_origin == next_origin else 0)
            for mask, value in zip(_MASKS, hole, strict=True):
                open_log.log.cursors[stream ^ mask] = value
                self._state.storage.changes.cursors[topic, stream ^ mask] = value
