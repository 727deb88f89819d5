"""A broker may answer that it is unavailable for now. This module keeps its reason, and times the retry.

The wait is a quarter of how long the refusals have lasted, within `SHORTEST_WAIT` and `LONGEST_WAIT`. A
broker that does not answer at all is retried by `transport/backoff.py` instead.
"""

from typing import Final

from pubsub_udp.transport.node import NEVER, Logger

SHORTEST_WAIT: Final = 0.02
LONGEST_WAIT: Final = 0.5
RECOVERED_AFTER: Final = 2.0  # seconds without another refusal
WARN_AFTER: Final = 3.0  # A ring's ordinary failover ends sooner, and needs no warning.


class UnavailabilityTracker:
    def __init__(self, log: Logger | None = None) -> None:
        self.retry_at = NEVER
        self._log = log
        self._reason = ""
        self._warned_of = ""
        self._since = 0.0
        self._last_at = -NEVER

    def reason(self, now: float) -> str | None:
        """Return why a broker has recently refused, or None."""
        return self._reason if now - self._last_at < RECOVERED_AFTER else None

    def note(self, reason: str, now: float) -> None:
        """Record a refusal and schedule a retry. Warn once if the refusals go on for long."""
        if self.reason(now) is None:
            self._since, self._warned_of = now, ""
        self._reason, self._last_at = reason, now
        lasted = now - self._since
        self.retry_at = min(self.retry_at, now + min(max(SHORTEST_WAIT, lasted / 4), LONGEST_WAIT))
        if self._log and lasted >= WARN_AFTER and not self._warned_of:
            self._warned_of = reason
            self._log.warning("waiting: %s", reason)
