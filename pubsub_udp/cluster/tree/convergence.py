"""Detects that the routing tables have converged: after the tree has changed, and after any one update.

After a change of the tree, two phases cross it. A broker sends a phase over a link once it has received that
phase over all its other links. Links keep order, so the first phase follows everything that was flooded, and
the second follows everything that was sent in answer. When the second has come over every link, the broker
is *ready*: no table that its messages will meet lacks anything.

Brokers also count and acknowledge updates. An update is *settled* once all the updates that it caused further
on are settled. A broker never waits for the link that an update came from, so the waits form no cycle.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Final

from pubsub_udp.broker.receipt import Then
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.wire.peering import Phase, Settled

LAST_PHASE: Final = 2

_Wait = tuple[dict[Hop, int], Then]  # The dict has the number of updates that each hop must have settled.


class Convergence:
    def __init__(self) -> None:
        self.is_ready = True
        self._epoch = 0
        self._sent_phase: dict[Hop, int] = {}  # for each hop of the tree
        self._waits: dict[Ingress, deque[_Wait]] = {}
        self._unacknowledged: dict[Hop, None] = {}

    @property
    def is_settled(self) -> bool:
        return self.is_ready and not self._waits and all(hop.settled >= hop.sent for hop in self._sent_phase)

    @property
    def awaited_hops(self) -> list[Hop]:
        """Return the hops that keep this broker from being ready, by being furthest behind in the phases."""
        received = self._received_phases()
        lowest = min(received.values(), default=LAST_PHASE)
        return [hop for hop, phase in received.items() if phase == lowest < LAST_PHASE]

    def enter(self, epoch: int, hops: Sequence[Hop]) -> None:
        self._epoch, self._sent_phase, self.is_ready = epoch, dict.fromkeys(hops, 0), False

    def on_update(self, hop: Hop) -> None:
        hop.received += 1
        self._unacknowledged[hop] = None

    def forget(self, hop: Hop) -> None:
        self._unacknowledged.pop(hop, None)
        self._waits.pop(hop, None)

    def when_settled(self, then: Then, source: Ingress = None) -> None:
        """Call `then`, in order, once all updates so far are settled, since one may cover the caller's."""
        updates = {hop: hop.sent for hop in self._sent_phase if hop is not source and hop.settled < hop.sent}
        self._waits.setdefault(source, deque()).append((updates, then))

    def advance_phases(self) -> None:
        if self.is_ready:
            return
        received = self._received_phases()
        for phase in range(1, LAST_PHASE + 1):
            lacking = [hop for hop in received if received[hop] < phase]
            for hop in received if not lacking else lacking if len(lacking) == 1 else ():
                if self._sent_phase[hop] < phase:
                    self._sent_phase[hop] = phase
                    hop.send(Phase(self._epoch, phase))
            if lacking:
                return
        self.is_ready = True

    def end_waits(self, now: float) -> None:
        for hop in self._unacknowledged:
            self.when_settled(partial(_acknowledge, hop, hop.received), hop)
        self._unacknowledged.clear()
        for source, waits in list(self._waits.items()):
            while waits and self._are_settled(waits[0][0]):
                _, then = waits.popleft()
                then(now)
            if not waits:
                self._waits.pop(source, None)

    def _received_phases(self) -> dict[Hop, int]:
        return {hop: hop.phase.phase if hop.phase.epoch == self._epoch else 0 for hop in self._sent_phase}

    def _are_settled(self, updates: dict[Hop, int]) -> bool:
        return self.is_ready and all(
            hop.settled >= count or hop not in self._sent_phase for hop, count in updates.items()
        )


def _acknowledge(hop: Hop, updates: int, now: float) -> None:
    hop.send(Settled(updates))
