"""Logs a long pause in forwarding, and names the peers that it waits for.

After a change of the tree, no broker forwards until every link has answered. A link that has just been cut
prolongs that until the cut is noticed, which on a metered link takes minutes.
"""

from typing import Final

from pubsub_udp.cluster.tree.convergence import Convergence
from pubsub_udp.transport.node import NEVER, Logger

LONG_PAUSE: Final = 10.0


class PauseWarning:
    def __init__(self, convergence: Convergence, log: Logger) -> None:
        self._convergence = convergence
        self._log = log
        self._paused_at = NEVER
        self._has_warned = False

    def review(self, now: float) -> None:
        if self._convergence.is_ready:
            if self._has_warned:
                self._log.info("forwarding goes on after a pause of %.0f s", now - self._paused_at)
            self._paused_at, self._has_warned = NEVER, False
            return
        self._paused_at = min(self._paused_at, now)
        is_due = not self._has_warned and now >= self._paused_at + LONG_PAUSE
        if is_due and (hops := self._convergence.awaited_hops):
            self._has_warned = True
            self._log.warning(
                "forwarding has been paused for %.0f s, since a link came or went; it waits for an answer"
                " from or through %s. A shorter peer-keepalive ends a silent link sooner",
                now - self._paused_at,
                ", ".join(repr(hop.name) for hop in hops),
            )
