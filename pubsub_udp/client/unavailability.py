"""A broker's "not now": why, and when to try again."""

from typing import Final

from pubsub_udp.transport.node import NEVER, Log

SHORTEST_WAIT: Final = 0.02
LONGEST_WAIT: Final = 0.5
RECOVERED_AFTER: Final = 2.0  # without another refusal
WARN_AFTER: Final = 3.0  # a ring changes hands faster


class UnavailabilityTracker:
    def __init__(self, log: Log | None = None) -> None:
        self.retry_at = NEVER
        self._log = log
        self._reason = ""
        self._warned_of = ""
        self._since = 0.0
        self._last_at = -NEVER

    def reason(self, now: float) -> str | None:
        return self._reason if now - self._last_at < RECOVERED_AFTER else None

    def note(self, reason: str, now: float) -> None:
        if self.reason(now) is None:
            self._since, self._warned_of = now, ""
        self._reason, self._last_at = reason, now
        lasted = now - self._since
        self.retry_at = min(self.retry_at, now + min(max(SHORTEST_WAIT, lasted / 4), LONGEST_WAIT))
        if self._log and lasted >= WARN_AFTER and not self._warned_of:
            self._warned_of = reason
            self._log.warning("waiting: %s", reason)
