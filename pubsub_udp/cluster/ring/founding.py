"""Which of several brokers that have no ring yet founds one."""

from collections.abc import Iterable
from typing import Final

from pubsub_udp.wire.ring import FounderCandidate

# Members call a broker that has dropped out every second, so one that restarts hears of its ring in time.
FOUNDING_WAIT: Final = 1.5
MAX_HOPS: Final = 32  # so that the claim of a broker that has died fades

UNSURE: Final = 0  # one of its peers has not answered, and may have a ring
NAMES_NO_PEER: Final = 1
NAMES_PEERS: Final = 2


def best_claim(own: FounderCandidate, heard: Iterable[FounderCandidate]) -> FounderCandidate:
    counts = [each for each in heard if each.hops < MAX_HOPS and each.name != own.name]
    if own.rank == NAMES_NO_PEER:  # it was started as the first, so it waits for nobody's peers
        counts = [each for each in counts if each.rank != UNSURE]
    return min([own, *(each._replace(hops=each.hops + 1) for each in counts)])
