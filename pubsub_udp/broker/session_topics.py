"""Names the topics whose retained messages hold the records of MQTT sessions.

In a ring such a topic has an owner and replicas like any other, so a record survives a failover. Only the
client that it is named after may use it. Outside a ring no client may, and it never leaves its broker.
"""

from hashlib import blake2b

from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.session import Session
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.wire.batch import decode_batch


def session_topic(key_name: str, client: str) -> str:
    """Return the client's session topic. A name holds no NUL, so no two pairs of names give the same text."""
    return SESSION_PREFIX + blake2b(f"{key_name}\0{client}".encode(), digest_size=16).hexdigest()


def record_of(session: Session, log: MessageLog, now: float) -> bytes:
    """Return the record of the client's MQTT session, which is empty if it has none."""
    batch = log.retained.get(session_topic(session.key_name, session.name), now)
    return decode_batch(batch.body)[1].payloads[0] if batch else b""
