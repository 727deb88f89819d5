"""Builds compact datagrams, and has the strategies that their tests share."""

from hypothesis import strategies as st

from pubsub_udp.wire.compact import encode_first_head, encode_later_head, plain_tail, record_tail
from pubsub_udp.wire.header import SEQUENCED


def bits(count):
    """Return a strategy for integers in which every length of varint is likely."""
    edges = [value for shift in range(7, count, 7) for value in ((1 << shift) - 1, 1 << shift)]
    any_length = st.integers(1, count).flatmap(lambda length: st.integers(0, 2**length - 1))
    return any_length | st.sampled_from([*edges, 2**count - 1])


def notice(kind, body=b"", topic=0, low=0, flags=0):
    return kind, topic, low, flags, plain_tail(body)


def record(kind, body, *place, topic=1, sequence=0, age_us=0, flags=0):
    return kind, topic, sequence & 0xFF, flags | SEQUENCED, record_tail(sequence, age_us, body, *place)


def datagram(first, *later, connection=9, stamp=0, number=4):
    """Join packets from `notice` and `record`."""
    start = encode_first_head(*first[:4], connection, stamp, number) + first[4]
    return start + b"".join(encode_later_head(*packet[:4]) + packet[4] for packet in later)
