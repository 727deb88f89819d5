"""This is what a spool keeps, and what it asks of its storage.

Each message has a *key*: the number of its stream in the high bits, and its index in the low ones. Streams
are numbered in the order in which they begin, so a topic's keys rise in the order of publishing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

from msgspec import Struct

from pubsub_udp.client.spool.boots import Boot
from pubsub_udp.errors import SpoolError

INDEX_BITS: Final = 32
LAST_INDEX: Final = (1 << INDEX_BITS) - 1
# A message and a stream count so many bytes against the size limit, beyond their contents.
ROW_OVERHEAD: Final = 64
STREAM_OVERHEAD: Final = 128


@dataclass(slots=True, eq=False)
class StoredStream:
    """This is what one opening of the spool has published on one topic."""

    number: int
    topic: str
    publisher: str
    salt: int
    boot: int
    has_holes: bool = False
    sent: int = 0  # The broker may have the messages up to this index.
    new_name: str = ""  # It is sent under this name and that name's id, since its own was refused.
    # These describe the messages that are left.
    count: int = 0
    weight: int = 0
    last: int = 0  # an index
    first_time: float = 0.0
    last_time: float = 0.0

    def key(self, index: int) -> int:
        return self.number << INDEX_BITS | index


class Row(Struct, gc=False):
    """This is one message. It is a msgspec Struct, which is made several times faster than a named tuple."""

    key: int
    time: float  # on the monotonic clock of its stream's boot
    ttl_us: int | None
    retain: int  # 0 or 1, as SQLite holds a boolean
    recipient: bytes
    attributes: bytes
    payload: bytes
    dropped: int  # So many messages were dropped just before it. From `UNKNOWN_COUNT` on, nobody knows.
    weight: int
    is_damaged: bool = False


def weight_of(recipient: bytes, attributes: bytes, payload: bytes) -> int:
    return len(recipient) + len(attributes) + len(payload) + ROW_OVERHEAD


class SpoolContents(NamedTuple):
    """This is what an opening finds. It holds no message."""

    name: str | None  # of the last client
    boots: list[Boot]  # oldest first
    streams: list[StoredStream]  # oldest first
    set_aside_weight: int
    untold: dict[str, int]  # By topic, so many lost messages wait for a later one to report them.


class LostCounts(NamedTuple):
    """This says where the count of lost messages is kept, until subscribers are told."""

    by_key: Mapping[int, int]  # These are added to the `dropped` of later messages.
    untold: Mapping[str, int]  # This replaces `SpoolContents.untold`.


class SpoolStorage(Protocol):
    """Changes are written in order, and any method may raise `SpoolError`.

    On a full disk, `save_`, `remove_` and `forget_` succeed and are written later, so that the spool drains.
    """

    @property
    def title(self) -> str:
        """Return how an error names the spool."""

    def damage(self, finding: str) -> SpoolError:
        """Return the error for damage that ends the spool's use."""

    def check_present(self) -> None:
        """Raise if the spool has been deleted since it was opened."""

    def load(self) -> SpoolContents: ...

    def add(self, stream: StoredStream, row: Row, untold: Mapping[str, int] | None = None) -> None:
        """Write the message and all earlier changes. In the same commit, replace `untold` if it is given."""

    def read(self, stream: StoredStream, after: int, count: int, size: float) -> list[Row]:
        """Return at most `count` rows after that key, which weigh at most `size` unless there is just one."""

    def save_name(self, name: str) -> None: ...

    def save_boot(self, boot: Boot) -> None: ...

    def forget_boot(self, number: int) -> None: ...

    def save_stream(self, stream: StoredStream) -> None: ...

    def remove_stream(self, stream: StoredStream) -> None: ...

    def remove_rows(self, stream: StoredStream, up_to: int) -> None: ...

    def drop(self, keys: Sequence[int], counts: Mapping[int, int]) -> None:
        """Delete these messages, and in the same commit add to the `dropped` of others, by key."""

    def set_aside(
        self, stream: StoredStream, first: int, last: int, reason: str, lost: LostCounts | None
    ) -> None:
        """Move the messages between these keys to where they are kept but not sent, in one commit."""

    def discard_set_aside(self, weight: float) -> tuple[int, int]:
        """Delete the oldest that were set aside until that weight is free. Return their count and weight."""
