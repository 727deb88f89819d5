"""Packs a set of directed links into a Bloom filter, which may seem to hold a link that was never added."""

import struct
from collections.abc import Collection
from functools import lru_cache
from hashlib import blake2b
from typing import Final

from pubsub_udp.wire.envelope import MAX_MARKS

HASHES: Final = 8
BITS_PER_LINK: Final = 12  # with 8 hashes, about 0.3% false positives
MIN_BYTES: Final = 8

LinkId = tuple[int, int | str]  # from a broker, to a broker or to a client


@lru_cache(maxsize=4096)
def _hashes(link: LinkId) -> tuple[int, ...]:
    source, target = link
    text = source.to_bytes(8) + (
        b"c" + target.encode() if isinstance(target, str) else b"b" + target.to_bytes(8)
    )
    return struct.unpack(f">{HASHES}I", blake2b(text, digest_size=4 * HASHES).digest())


def make_bloom(links: Collection[LinkId]) -> bytes:
    bloom = bytearray(min(MAX_MARKS, max(MIN_BYTES, -(-len(links) * BITS_PER_LINK // 8))))
    for link in links:
        for value in _hashes(link):
            bloom[value // 8 % len(bloom)] |= 1 << value % 8
    return bytes(bloom)


def may_contain(bloom: bytes, link: LinkId) -> bool:
    return bool(bloom) and all(bloom[value // 8 % len(bloom)] >> value % 8 & 1 for value in _hashes(link))


def false_positive_rate(bloom: bytes) -> float:
    """Return the chance that the filter seems to hold a given link that was not added."""
    return (int.from_bytes(bloom).bit_count() / (8 * len(bloom))) ** HASHES
