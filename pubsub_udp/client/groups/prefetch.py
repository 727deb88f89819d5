"""Works out how many messages should wait in a member's inbox.

They should last the application for as long as it takes to get more, and no longer, since another member may
be idle meanwhile. So a quick application gets many, and a slow one gets each message when it asks for it.
"""

from typing import Final

MARGIN: Final = 0.05  # The inbox holds so many seconds of work, beyond two round trips.
# The mean is taken over about this much work, or so many messages.
REMEMBERED_TIME: Final = 2.0
REMEMBERED_MESSAGES: Final = 4000
GROWTH: Final = 4  # The count starts low, since the first messages say little about the rest.


class Prefetch:
    def __init__(self, most: int) -> None:
        self._most = most
        self._busy_time = 0.0
        self._messages = 0.0
        self._total = 0

    def note_work(self, messages: int, seconds: float) -> None:
        if self._busy_time > REMEMBERED_TIME or self._messages > REMEMBERED_MESSAGES:
            self._busy_time, self._messages = self._busy_time / 2, self._messages / 2
        self._busy_time += seconds
        self._messages += messages
        self._total += messages

    def count(self, round_trip: float, is_waiting: bool) -> int:
        most = float(min(self._most, GROWTH * self._total))
        if self._busy_time > 0:
            most = min(most, (2 * round_trip + MARGIN) * self._messages / self._busy_time)
        return max(int(most), is_waiting)
