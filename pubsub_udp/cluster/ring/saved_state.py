"""Reads and writes the facts that a member's store holds about the ring itself."""

from math import inf
from random import Random
from typing import Final, NamedTuple

from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.log.storage import LOST_FACTS, LOST_WRITES, StorageQueue
from pubsub_udp.errors import StoreError
from pubsub_udp.wire.ring import BALLOT, REDIRECT, Ballot, View

VIEW: Final = "ring view"
_MEMBER: Final = "ring member"
_VOTE: Final = "ring vote"
_COMPLETE: Final = "ring complete"
_KNOWS: Final = "ring knows subscriptions"


class SavedState(NamedTuple):
    view: View | None = None
    vote: Ballot = Ballot(0, 0, 0, 0)
    complete: int = 0
    knows_subscriptions: bool = False


def own_id(facts: dict[str, bytes], disk: StorageQueue, random: Random) -> int:
    if _MEMBER not in facts:
        facts[_MEMBER] = disk.changes.facts[_MEMBER] = random.randbytes(8)
    return int.from_bytes(facts[_MEMBER])


def recall_saved(facts: dict[str, bytes]) -> SavedState:
    if VIEW not in facts:
        return SavedState()
    view, vote = REDIRECT.decode(facts[VIEW]), BALLOT.decode(facts[_VOTE])
    knows_subscriptions = any(facts[_KNOWS]) and not facts.get(LOST_WRITES)
    return SavedState(view, vote, int.from_bytes(facts[_COMPLETE]), knows_subscriptions)


def ring_facts(view: bytes, vote: Ballot, complete: int, knows_subscriptions: bool) -> dict[str, bytes]:
    knows = bytes([knows_subscriptions])
    return {VIEW: view, _VOTE: BALLOT.encode(vote), _COMPLETE: complete.to_bytes(8), _KNOWS: knows}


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
        log.offsets.registry.lost_at = -inf  # The other members know the subscriptions.
