"""Derives the names under which a broker keeps a group."""

import re
from hashlib import blake2b
from typing import Final

from pubsub_udp.broker.session import Session
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import SHARE_PREFIX
from pubsub_udp.wire.control import Join

SHOWN_LETTERS: Final = 40  # So much of a group's name fits into a longer name, whatever its letters.
_DERIVED_ID: Final = re.compile(re.escape(SHARE_PREFIX) + ".*/[0-9a-f]{24}", re.DOTALL)


def digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def group_id(session: Session, join: Join, where: Filter) -> str:
    """Return what tells the group from all others. A persistent log keeps it under this durable name.

    As in MQTT, members of one name that ask for different messages are different groups.
    """
    request = join.subscribe
    if request.durable:
        return request.durable
    if join.group:
        return f"{shared_client(join.group)}/{digest(join.group, sorted(request.patterns), str(where))}"
    return f"{SHARE_PREFIX}/{digest(session.name, session.instance, request.subscription)}"


def is_derived_id(durable: str) -> bool:
    return _DERIVED_ID.fullmatch(durable) is not None


def shared_client(group: str) -> str:
    """Return the name that stands for a group where tables show a subscription's client."""
    return SHARE_PREFIX + group[:SHOWN_LETTERS]
