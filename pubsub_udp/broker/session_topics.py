"""Names the topics whose retained messages hold the records of MQTT sessions.

In a ring such a topic has an owner and replicas like any other, so a record survives a failover. Only the
client that it is named after may use it. Outside a ring no client may, and it never leaves its broker.

A ring replaces a record by compare-and-swap. A member that was cut off may still hold a connection which the
client has long given up, and that connection must not put its old state over the state of a newer one.
"""

from hashlib import blake2b

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.receipt import Answer
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.wire.batch import decode_batch
from pubsub_udp.wire.control import Code


def session_topic(key_name: str, client: str) -> str:
    """Return the client's session topic. A name holds no NUL, so no two pairs of names give the same text."""
    return SESSION_PREFIX + blake2b(f"{key_name}\0{client}".encode(), digest_size=16).hexdigest()


def record_in(body: bytes) -> tuple[bytes, int]:
    """Return the record in a session topic's retained batch, and its index. Without a batch it is empty."""
    if not body:
        return b"", 0
    head, contents = decode_batch(body)
    return contents.payloads[0], head.last


def swap_refusal(batch: Batch, kept: Batch | None) -> Answer | None:
    """Refuse the batch if the record has changed since its sender last saw it.

    A missing record may merely have expired, so it does not prove that the client has another connection.
    """
    head = batch.head
    if kept is None:
        if head.previous > 0 and record_in(batch.body)[0]:
            return (
                Code.INVALID,
                "it has expired while the ring was unavailable, or another connection ended it",
            )
    elif head.previous != kept.head.last and head.stream != kept.head.stream:
        return Code.REPLACED, "another connection has changed it"
    return None
