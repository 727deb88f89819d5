"""Decides when a live analysis announces a verdict, and keeps those that it has announced.

An incident looks different as more of it is captured. So a verdict is announced once it has stood for a few
seconds, again when it has ended, and once more if later traffic shows it to have been wrong."""

import json
from collections.abc import Iterator, Sequence
from typing import Final

from pubsub_udp.analysis.diagnosis.traffic import Period
from pubsub_udp.analysis.following.compaction import HISTORY_NS
from pubsub_udp.analysis.following.state import State
from pubsub_udp.analysis.results import Figures
from pubsub_udp.capture.frames import SECOND_NS

ONGOING, ENDED, WITHDRAWN = "ongoing", "ended", "withdrawn"
_STANDING_SECONDS: Final = 3
_OVER_NS: Final = 3 * SECOND_NS  # An incident has ended after this much later traffic.


class Announcements:
    """Tracks the announced verdicts. Call its methods within a transaction of the state."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.revision = 0  # counts the changes to the verdicts that stand
        self._waiting: list[tuple[Figures, float]] = []  # each with the time at which it was first found

    def update(
        self, verdicts: Sequence[Figures], latest_ns: int, now: float | None
    ) -> Iterator[tuple[str, Figures]]:
        """Yield each verdict to announce, with its status. Without `now`, none is held back."""
        db = self._state.db
        # The diagnosis forgets old traffic, so only what it says of recent times counts.
        since_ns = self._state.get("announced until", 0) - HISTORY_NS // 2
        self._state.set("announced until", latest_ns)
        rows = db.execute("SELECT rowid, status, verdict FROM verdicts WHERE end_ns >= ?", (since_ns,))
        told = {row: (status, json.loads(text)) for row, status, text in rows}
        waiting, self._waiting = self._waiting, []
        for verdict in sorted(verdicts, key=lambda each: each["start_ns"]):
            if verdict["end_ns"] < since_ns:
                continue
            status = ENDED if latest_ns - verdict["end_ns"] >= _OVER_NS else ONGOING
            rows_of_it = [row for row, (_, other) in told.items() if _is_same(verdict, other)]
            earlier = [told.pop(row) for row in rows_of_it]
            found_at = next((at for other, at in waiting if _is_same(verdict, other)), now or 0)
            if not earlier and status == ONGOING and now is not None and now - found_at < _STANDING_SECONDS:
                self._waiting.append((verdict, found_at))
                continue
            verdict = verdict | {
                "start_ns": min(
                    [verdict["start_ns"], *(e["start_ns"] for _, e in earlier if e["start_ns"] < since_ns)]
                )
            }
            if earlier != [(status, verdict)]:
                self.revision += 1
                db.executemany("DELETE FROM verdicts WHERE rowid = ?", [(row,) for row in rows_of_it])
                values = verdict["start_ns"], verdict["end_ns"], status, json.dumps(verdict)
                db.execute("INSERT INTO verdicts VALUES (?, ?, ?, ?)", values)
            has_grown = status == ENDED and all(
                verdict["end_ns"] - e["end_ns"] > _OVER_NS for _, e in earlier
            )
            if has_grown or status not in [each for each, _ in earlier]:
                yield status, verdict
        for row, (_, verdict) in told.items():
            if verdict["end_ns"] >= since_ns + HISTORY_NS // 4:
                db.execute("DELETE FROM verdicts WHERE rowid = ?", (row,))
                self.revision += 1
                yield WITHDRAWN, verdict

    def told(self) -> Iterator[Figures]:
        """Yield every verdict that stands, in order of time."""
        return (
            json.loads(text)
            for (text,) in self._state.db.execute("SELECT verdict FROM verdicts ORDER BY start_ns")
        )


def _is_same(one: Figures, other: Figures) -> bool:
    party = "client" if one["client"] else "link" if one["between_brokers"] else "broker"
    if (one["cause"], one["client"], one[party]) != (other["cause"], other["client"], other[party]):
        return False
    if one["cause"] == "queue" and one["direction"] != other["direction"]:
        return False
    return Period(one["start_ns"], one["end_ns"]).overlap_ns(Period(other["start_ns"], other["end_ns"])) >= 0
