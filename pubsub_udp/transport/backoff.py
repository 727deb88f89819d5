"""Decides how long a dialer waits between its attempts to reach a broker."""

from random import Random
from typing import Final

from pubsub_udp.transport.node import NEVER

ASSUMED_GRACE: Final = 120.0  # until a broker has told its own
EAGER_WAIT: Final = 1.0
EAGER_FOR: Final = 10.0
WAIT_WITHIN_GRACE: Final = 2.0
LONGEST_WAIT: Final = 15.0
LONGEST_METERED_WAIT: Final = 30.0
WAIT_AFTER_REFUSAL: Final = 0.5
LONGEST_WAIT_FOR_A_KEY: Final = 30.0
JITTER: Final = 0.25  # spreads out the return of a fleet that lost its broker at one moment


class Backoff:
    """While the broker still keeps the session, attempts stay frequent enough to resume it."""

    def __init__(self, is_metered: bool, random: Random) -> None:
        self.is_metered = is_metered
        self._random = random
        self._grace = ASSUMED_GRACE
        self._session_lasts = ASSUMED_GRACE
        self._failing_since = NEVER
        self._refused_keys = 0

    def on_connected(self, grace: float, silence: float) -> None:
        """Reset the back-off. `silence` is how long the broker waits before its grace period begins."""
        self._grace = grace or ASSUMED_GRACE
        self._session_lasts = silence + self._grace
        self._failing_since, self._refused_keys = NEVER, 0

    def on_failing(self, since: float) -> None:
        self._failing_since = min(self._failing_since, since)

    def after_silence(self, wait: float, addresses: int, now: float) -> float:
        """Return the wait after an attempt, at most `wait`. The addresses are tried in turn."""
        longest = self._longest(now) if self.is_metered else max(EAGER_WAIT, self._longest(now) / addresses)
        return self._with_jitter(min(wait, longest))

    def after_refusal(self, is_about_the_key: bool, now: float) -> float:
        if is_about_the_key:
            self._refused_keys = min(self._refused_keys + 1, 16)
            return self._with_jitter(min(WAIT_AFTER_REFUSAL * 2**self._refused_keys, LONGEST_WAIT_FOR_A_KEY))
        wait = max(WAIT_AFTER_REFUSAL, (now - self._failing_since) / 8)
        return self._with_jitter(min(wait, self._longest(now)))

    def _longest(self, now: float) -> float:
        failed_for = now - self._failing_since
        if self.is_metered:
            return min(max(EAGER_WAIT, failed_for / 3), LONGEST_METERED_WAIT)
        if failed_for < EAGER_FOR:
            return EAGER_WAIT
        # A broker that restarts on a store keeps sessions for another grace period.
        longest = min((failed_for - self._session_lasts) / 4, self._grace / 4, LONGEST_WAIT)
        return max(WAIT_WITHIN_GRACE, longest)

    def _with_jitter(self, wait: float) -> float:
        return wait * (1 - JITTER * self._random.random())
