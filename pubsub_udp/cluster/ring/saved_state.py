"""What a ring's member keeps in its store about the ring itself."""

from math import inf
from random import Random
from typing import Final

from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.log.storage import LOST_FACTS, LOST_WRITES, StorageQueue
from pubsub_udp.cluster.ring.membership import Saved
from pubsub_udp.errors import StoreError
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


def check_store(log: MessageLog, has_peers: bool) -> None:
    """Refuse a store that a ring has written outside a ring, and one that cannot be trusted inside it."""
    view = recall_saved(log.facts).view if log.is_replicated and not log.facts.get(LOST_FACTS) else None
    if not log.is_replicated:
        if VIEW in log.facts:
            raise StoreError(
                "the store is a ring member's; start the broker with --routing ring, or on another folder"
            )
    elif log.facts.get(LOST_FACTS):
        raise StoreError(
            "the store's record of its ring is damaged; start the broker on an empty folder,"
            " and the other members give it new copies"
        )
    elif has_peers and view is None and log.state.logs.by_topic:
        raise StoreError(
            "the store has topics from outside a ring; start it as the first member, without --peer,"
            " or join on an empty folder"
        )
    elif has_peers or (view and len(view.members) > 1):
        log.offsets.lost_at = -inf  # The other members know the subscriptions.
