"""What a ring's member keeps in its store about the ring itself."""

from random import Random
from typing import Final

from pubsub_udp.broker.log.storage import LOST_WRITES, StorageQueue
from pubsub_udp.cluster.ring.membership import Saved
from pubsub_udp.wire.ring import BALLOT, REDIRECT

VIEW: Final = "ring view"
_MEMBER: Final = "ring member"
_VOTE: Final = "ring vote"
_COMPLETE: Final = "ring complete"
_KNOWS: Final = "ring knows subscriptions"


def own_id(facts: dict[str, bytes], disk: StorageQueue, random: Random) -> int:
    if _MEMBER not in facts:
        facts[_MEMBER] = disk.changes.facts[_MEMBER] = random.randbytes(8)
    return int.from_bytes(facts[_MEMBER])


def recall_saved(facts: dict[str, bytes]) -> Saved:
    if VIEW not in facts:
        return Saved()
    view, vote = REDIRECT.decode(facts[VIEW]), BALLOT.decode(facts[_VOTE])
    knows_subscriptions = any(facts[_KNOWS]) and not facts.get(LOST_WRITES)
    return Saved(view, vote, int.from_bytes(facts[_COMPLETE]), knows_subscriptions)


def remember(saved: Saved, disk: StorageQueue) -> None:
    if saved.view:
        disk.changes.facts |= {
            VIEW: REDIRECT.encode(saved.view),
            _VOTE: BALLOT.encode(saved.vote),
            _COMPLETE: saved.complete.to_bytes(8),
            _KNOWS: bytes([saved.knows_subscriptions]),
        }
