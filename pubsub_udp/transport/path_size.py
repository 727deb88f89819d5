"""Finds the largest datagram that the path carries, without relying on ICMP (compare RFC 8899).

The size falls to a safe one when large datagrams are lost in several rounds in a row. Padded probes then
search for a larger size, and only an acknowledged datagram ever raises it.
"""

from typing import Final

from pubsub_udp.wire.header import MIN_DATAGRAM_LIMIT, SAFE_DATAGRAM

ROUNDS_BEFORE_FALLBACK: Final = 4
PROBE_INTERVAL: Final = 1.0
TRIES_OF_A_SIZE: Final = 2
CLOSE_ENOUGH: Final = 32  # bytes
FIRST_SEARCH_WAIT: Final = 2.0
LONGEST_SEARCH_WAIT: Final = 600.0


class PathSize:
    def __init__(self, size: int, ceiling: int, now: float, probes_on_demand: bool = False) -> None:
        """With `probes_on_demand`, each search waits for a record that has not fitted."""
        self.size = size
        self.ceiling = ceiling
        self.should_search = not probes_on_demand
        self._probes_on_demand = probes_on_demand
        self._failed_rounds = 0
        self._smallest_lost = ceiling
        self._round_ends_at = 0
        self._too_large = ceiling + 1
        self._candidate = 0
        self._tries = 0
        self._is_heard = True  # since the last probe; in an outage a probe's loss proves nothing
        self._search_wait = FIRST_SEARCH_WAIT
        self._probe_at = now + PROBE_INTERVAL

    def on_acked(self, datagram_size: int) -> None:
        self._is_heard = True
        if datagram_size > self.size:
            self.size = datagram_size
            self._too_large = max(self._too_large, datagram_size + 1)
        if datagram_size >= self._smallest_lost:
            self._failed_rounds, self._smallest_lost = 0, self.ceiling

    def on_lost(self, datagram_size: int, number: int, next_number: int, now: float) -> None:
        if not MIN_DATAGRAM_LIMIT < datagram_size <= self.size or number < self._round_ends_at:
            return
        self._round_ends_at, self._smallest_lost = next_number, min(self._smallest_lost, datagram_size)
        self._failed_rounds += 1
        if self._failed_rounds >= ROUNDS_BEFORE_FALLBACK:
            self.size = SAFE_DATAGRAM if self._smallest_lost > SAFE_DATAGRAM else MIN_DATAGRAM_LIMIT
            self._failed_rounds, self._smallest_lost, self._candidate = 0, self.ceiling, 0
            self._too_large, self._search_wait = self.ceiling + 1, FIRST_SEARCH_WAIT
            self._is_heard, self._probe_at = False, now

    def take_probe(self, now: float) -> int:
        """Return the size of a padded datagram to send now, or 0."""
        if self.size >= self.ceiling or now < self._probe_at or not (self._is_heard and self.should_search):
            return 0
        self._tries = self._tries + 1 if self._candidate > self.size else 0
        if self._tries >= TRIES_OF_A_SIZE:
            self._too_large, self._tries = self._candidate, 0
        self._candidate = self._next_candidate()
        if self._candidate:
            self._is_heard, self._probe_at = False, now + PROBE_INTERVAL
        else:
            self._too_large, self._probe_at = self.ceiling + 1, now + self._search_wait
            self.should_search = not self._probes_on_demand
            self._search_wait = min(4 * self._search_wait, LONGEST_SEARCH_WAIT)
        return self._candidate

    def _next_candidate(self) -> int:
        """Try the two usual sizes first, and bisect only below them."""
        if self._too_large > self.ceiling:
            return self.ceiling
        if self.size < SAFE_DATAGRAM < self._too_large:
            return SAFE_DATAGRAM
        is_open = self.size < SAFE_DATAGRAM and self._too_large - self.size > CLOSE_ENOUGH
        return (self.size + self._too_large) // 2 if is_open else 0
