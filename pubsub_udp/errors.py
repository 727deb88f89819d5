"""This module defines every exception that the package raises on purpose."""

from collections.abc import Sequence
from typing import NamedTuple


class PubSubError(Exception):
    """All our errors derive from this. Its text is one line that names the cause."""


class InvalidArgument(PubSubError, ValueError):
    """A name, address, attribute or setting cannot be used."""


class MessageTooLarge(InvalidArgument):
    """A message is over the limit of its dialect. Nothing of it was sent."""


class AddressUnavailable(PubSubError):
    """A socket could not be opened on the address, or its host name is unknown."""


class BrokerUnreachable(PubSubError):
    """No broker answered within the time-out."""


class Unavailable(BrokerUnreachable):
    """A broker answered, but could not do it in time: its store is full, or it is in a minority."""


class Refused(PubSubError):
    """The broker answered, and the answer was no."""


class NoSuchTopic(Refused):
    """The topic has to exist for this, and does not."""


class WrongKey(Refused):
    """The broker needs a key, has none, or does not know this one."""


class NotPermitted(Refused):
    """The client's key does not allow it."""


class NoServer(Refused):
    """Nobody serves the command, so the request was not run."""


class RequestFailed(PubSubError):
    """A request got no good reply. It has run once or not at all."""


class Evicted(Refused):
    """The broker's operator removed this client."""


class NotAdvertised(InvalidArgument):
    """A message lies outside all that its publisher advertised on the topic. Nothing of it was sent."""


class Replaced(Refused):
    """Another client took this client's name."""


class Closed(PubSubError):
    """The client or subscription was used after it was closed."""


class UnconfirmedMessage(NamedTuple):
    """`Unconfirmed.messages` lists these."""

    topic: str
    payload: bytes
    attributes: dict[str, str | int | float | bool]


class Unconfirmed(PubSubError):
    """The broker has not confirmed some published messages. They may or may not have reached it."""

    def __init__(self, text: str, messages: Sequence[UnconfirmedMessage] = ()) -> None:
        super().__init__(text)
        self.messages = list(messages)


class MalformedPacket(PubSubError):
    """Bytes from the network do not follow the protocol."""


class ProtocolViolation(PubSubError):
    """A peer's well-formed packets break a rule, so its connection cannot go on."""


class ConfigError(PubSubError):
    """A configuration or key file cannot be read, or has a mistake."""


class StoreError(PubSubError):
    """A store cannot be opened."""


class SpoolError(PubSubError):
    """A spool is in use, is damaged, or cannot be written."""


class SpoolFull(SpoolError):
    """A spool or its disk has no room for a message. Nothing of it was kept."""


class CaptureError(PubSubError):
    """A packet capture cannot be read, written or analysed."""
