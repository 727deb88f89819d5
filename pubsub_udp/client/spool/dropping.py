"""Drops a full spool's oldest messages, so that each subscriber can be told exactly how many it has missed.

The count of what is dropped goes to the next message of the same topic and recipient, which bears it to the
subscribers. So the newest of those always stays. A message that was sent stays too, since the broker may
have it, and then it would be counted as missed although it had arrived.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pubsub_udp.client.spool.backlog import Backlog
from pubsub_udp.client.spool.storage import STREAM_OVERHEAD, SpoolStorage, StoredStream


class Candidate(NamedTuple):
    boot: int
    time: float
    key: int  # It is unique, so the later fields are never compared.
    weight: int
    dropped: int
    backlog: Backlog
    stream: StoredStream
    successor: int = 0  # a key


def drop_oldest(storage: SpoolStorage, backlogs: Iterable[Backlog], weight: float) -> list[Candidate]:
    """Drop messages until that weight is free or none may go, and return them."""
    dropped, counts, by_stream = [], Counter[int](), Counter[StoredStream]()
    for each in heapq.merge(*map(_candidates, backlogs)):
        counts[each.successor] += 1 + each.dropped + counts.pop(each.key, 0)
        dropped.append(each)
        by_stream[each.stream] += 1
        weight -= each.weight + (STREAM_OVERHEAD if by_stream[each.stream] == each.stream.count else 0)
        if weight <= 0:
            break
    if dropped:
        storage.drop([each.key for each in dropped], counts)
    for each in dropped:
        each.backlog.subtract(each.stream, 1, each.weight)
    return dropped


def _candidates(backlog: Backlog) -> Iterator[Candidate]:
    latest: dict[bytes, Candidate] = {}  # by recipient
    for stream, row in backlog.rows(is_unsent=True):
        if not row.is_damaged:  # A damaged one is reported when its turn comes.
            if before := latest.get(row.recipient):
                yield before._replace(successor=row.key)
            latest[row.recipient] = Candidate(
                stream.boot, row.time, row.key, row.weight, row.dropped, backlog, stream
            )
