"""Turn the broker's records into rows with checksums, and back.

The last column of every row is a blob that ends with a CRC-32. It covers the other columns, encoded as one
MessagePack array, and then the rest of that blob.
"""

import json
from typing import Any, Final

from construct import Int32ub
from msgspec import msgpack
from zlib_ng.zlib_ng import crc32  # zlib's own gives the same values, but slows the store by a fifteenth.

from pubsub_udp.broker.log.storage import Summary
from pubsub_udp.wire.copies import EpochEntry, LogHead, SubscriptionRecord

Row = tuple[Any, ...]

CHECKSUM_SIZE: Final[int] = Int32ub.sizeof()
BOOT_SIZE: Final[int] = Int32ub.sizeof()
BATCH_TRAILER: Final = BOOT_SIZE + CHECKSUM_SIZE
_SIGN: Final = 1 << 63
_encode: Final = msgpack.Encoder().encode


def signed(value: int) -> int:
    """Fit an unsigned number of 64 bits into SQLite's integers, which have a sign."""
    return value - 2 * _SIGN if value >= _SIGN else value


def unsigned(value: int) -> int:
    return value % (2 * _SIGN)


def seal(columns: Row, blob: bytes = b"") -> Row:
    """Return the row to store."""
    return (*columns, blob + crc32(blob, crc32(_encode(columns))).to_bytes(CHECKSUM_SIZE))


def unseal(row: Row) -> bytes | None:
    """Return a stored row's blob without its checksum, or None if the row is damaged."""
    blob = row[-1]
    if not isinstance(blob, bytes):
        return None
    content = blob[:-CHECKSUM_SIZE]
    is_sound = crc32(content, crc32(_encode(row[:-1]))).to_bytes(CHECKSUM_SIZE) == blob[-CHECKSUM_SIZE:]
    return content if is_sound else None


def seal_entry(topic: str, columns: Row, body: bytes, boot: int) -> Row:
    """Return the row of a batch. `columns` are its start, next, born, nice and own.

    The checksum leaves the topic out. It stands in the index as well, and a reader compares the two.
    """
    suffix = boot.to_bytes(BOOT_SIZE)
    checksum = crc32(suffix, crc32(body, crc32(_encode(columns))))
    return topic, *columns, b"".join((body, suffix, checksum.to_bytes(CHECKSUM_SIZE)))


def unseal_entry(row: Row) -> tuple[bytes, int] | None:
    """Return the body of a stored batch and the boot in which it was written, or None if it is damaged."""
    content = unseal(row[1:])
    if content is None or not isinstance(row[0], str):
        return None
    return content[:-BOOT_SIZE], int.from_bytes(content[-BOOT_SIZE:])


def is_sound(table: str, row: Row) -> bool:
    return (unseal_entry(row) if table == "entries" else unseal(row)) is not None


def log_row(topic: str, summary: Summary) -> Row:
    (log, exists, history, start, history_start), version, end, addressed_end, eras = summary
    columns = topic, signed(log), int(exists), history, start, history_start, version, end, addressed_end
    return seal(columns, json.dumps(eras).encode() if eras else b"[]")


def summary_of(row: Row, eras: bytes) -> Summary:
    _, log, present, history, start, history_start, version, end, addressed_end, _ = row
    head = LogHead(unsigned(log), present, history, start, history_start)
    known = () if eras == b"[]" else tuple(map(EpochEntry._make, json.loads(eras)))
    return Summary(head, version, end, addressed_end, known)


def subscription_row(terms: SubscriptionRecord, used_at: float) -> Row:
    patterns = json.dumps(list(terms.patterns), ensure_ascii=False)
    columns = terms.durable, terms.client, patterns, terms.where, terms.expiry_s, int(terms.gap)
    return seal((signed(terms.key), *columns, used_at, terms.owner))


def subscription_of(row: Row) -> tuple[SubscriptionRecord, float]:
    """Return a subscription's record, and when it was last used."""
    key, durable, client, patterns, where, expiry, gap, used_at, owner, _ = row
    terms = SubscriptionRecord(
        unsigned(key), durable, client, json.loads(patterns), where, expiry, gap=gap, owner=owner
    )
    return terms, used_at
