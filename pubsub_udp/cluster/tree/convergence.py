"""Tells when the tables are right: after the tree has changed, and after any one update.

Two waves cross each new tree. A broker passes a wave over a link once it has had it over all its other links.
The first follows all that is flooded, and the second all that was sent in answer. When the second has come
over every link, no table that this broker's messages will meet lacks anything.

An update is settled once all that it caused further on is. Waits only point away from where an update came
from, so on a tree they form no cycle.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Final, NamedTuple

from pubsub_udp.broker.receipt import Then
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.wire.peering import Phase, Settled

LAST_PHASE: Final = 2


class _Wait(NamedTuple):
    updates: dict[Hop, int]
    then: Then


class Convergence:
    def __init__(self) -> None:
        self.is_ready = True
        self._epoch = 0
        self._told: dict[Hop, int] = {}  # the phase, for each hop of the tree
        self._waits: dict[Ingress, deque[_Wait]] = {}
        self._unanswered: dict[Hop, None] = {}

    @property
    def is_settled(self) -> bool:
        return self.is_ready and not self._waits and all(hop.settled >= hop.sent for hop in self._told)

    def enter(self, epoch: int, hops: Sequence[Hop]) -> None:
        self._epoch, self._told, self.is_ready = epoch, dict.fromkeys(hops, 0), False

    def on_update(self, hop: Hop) -> None:
        hop.received += 1
        self._unanswered[hop] = None

    def forget(self, hop: Hop) -> None:
        self._unanswered.pop(hop, None)
        self._waits.pop(hop, None)

    def when_settled(self, then: Then, source: Ingress = None) -> None:
        """For all updates so far, so also for a wider one that covered the caller's. Calls come in order."""
        updates = {hop: hop.sent for hop in self._told if hop is not source and hop.settled < hop.sent}
        self._waits.setdefault(source, deque()).append(_Wait(updates, then))

    def advance_phases(self) -> None:
        if self.is_ready:
            return
        heard = {hop: hop.phase.phase if hop.phase.epoch == self._epoch else 0 for hop in self._told}
        for phase in range(1, LAST_PHASE + 1):
            lacking = [hop for hop in heard if heard[hop] < phase]
            for hop in heard if not lacking else lacking if len(lacking) == 1 else ():
                if self._told[hop] < phase:
                    self._told[hop] = phase
                    hop.send(Phase(self._epoch, phase))
            if lacking:
                return
        self.is_ready = True

    def end_waits(self, now: float) -> None:
        for hop in self._unanswered:
            self.when_settled(partial(_answer, hop, hop.received), hop)
        self._unanswered.clear()
        for source, waits in list(self._waits.items()):
            while waits and self._is_over(waits[0]):
                waits.popleft().then(now)
            if not waits:
                self._waits.pop(source, None)

    def _is_over(self, wait: _Wait) -> bool:
        return self.is_ready and all(
            hop.settled >= count or hop not in self._told for hop, count in wait.updates.items()
        )


def _answer(hop: Hop, updates: int, now: float) -> None:
    hop.send(Settled(updates))
