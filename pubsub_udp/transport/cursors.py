"""Tracks how far each stream has come, so that no message passes twice, even across connections."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Final, Generic, TypeVar

from mypy_extensions import mypyc_attr

from pubsub_udp.wire.control import Cursor

# The simulator shortens these two, so they are not Final, which the compiler would build in.
RESEND_HORIZON = 3600.0  # no publisher resends a batch that it first sent longer ago
CURSOR_LIFETIME = 2 * RESEND_HORIZON
MAX_CURSORS: Final = 250_000


@mypyc_attr(allow_interpreted_subclasses=True)
class Position:
    __slots__ = ("missed", "reached", "untold", "used_at")

    def __init__(self) -> None:
        self.reached = 0  # 0 until the stream's first message or gap
        self.missed = 0  # since the last message
        self.untold = 0  # missed or expired before the next message that the application takes
        self.used_at = 0.0


PositionType = TypeVar("PositionType", bound=Position)


class Cursors(Generic[PositionType]):
    def __init__(self, position_type: type[PositionType], limit: int = 0) -> None:
        self.forgotten = 0  # for want of room
        self._limit = limit or MAX_CURSORS
        self._position_type = position_type
        self._positions: OrderedDict[int, PositionType] = OrderedDict()  # least recently used first

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[PositionType]:
        return iter(self._positions.values())

    def of(self, stream: int, now: float) -> PositionType:
        position = self._positions.get(stream)
        if position is None:
            self._make_room(now)
            position = self._positions[stream] = self._position_type()
        else:
            self._positions.move_to_end(stream)
        position.used_at = now
        return position

    def clear(self) -> None:
        self._positions.clear()

    def forget(self, stream: int) -> None:
        self._positions.pop(stream, None)

    def most_recent(self, count: int) -> list[Cursor]:
        newest = islice(reversed(self._positions.items()), count)
        return [Cursor(stream, position.reached) for stream, position in newest]

    def _make_room(self, now: float) -> None:
        positions = self._positions
        while positions and now - next(iter(positions.values())).used_at > CURSOR_LIFETIME:
            positions.popitem(last=False)
        if len(positions) >= self._limit:
            positions.popitem(last=False)
            self.forgotten += 1
