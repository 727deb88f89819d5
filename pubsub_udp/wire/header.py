"""Defines the fixed header of every packet, and its extensions in the windowed dialect."""

from enum import IntEnum
from typing import Final

from construct import Int8ub, Int16ub, Int32ub, Int64ub, Struct

DEFAULT_PORT: Final = 50003
VERSION: Final = 1

MAX_DATAGRAM: Final = 1400
SAFE_DATAGRAM: Final = 1200  # fits the smallest MTU that IPv6 allows
MIN_DATAGRAM_LIMIT: Final = 512  # holds any handshake packet
MAX_MESSAGE: Final = 16 << 20
MAX_RECORD: Final = MAX_MESSAGE + (128 << 10)  # the largest message, its attributes and the headers
MIN_NICE: Final = -20
MAX_NICE: Final = 19

CONTROL_CHANNEL: Final = 0
SEQUENCE_MASK: Final = (1 << 40) - 1
WINDOWED: Final = 0x80  # the type byte's top bit
COMPACT: Final = 0x40  # its next bit, which marks the form in `compact.py`


class Kind(IntEnum):
    """A packet's kind is its type byte without the top two bits. The classic dialect ends at MESSAGE."""

    ACK = 0
    NAK = 1
    RTS = 2
    CTS = 3
    CREATION = 4
    PUBLICATION = 5
    SUBSCRIPTION = 6
    UNSUBSCRIPTION = 7
    MESSAGE = 8
    GAP = 9
    HEARTBEAT = 10
    COMMAND = 11
    CLOSE = 12
    CREDIT = 13
    END = 14
    RESET = 15
    CHALLENGE = 16
    RESPONSE = 17
    ADVERTISEMENT = 18
    SERVICE = 19
    WILL = 20
    # Only the brokers of a network send these.
    LINKS = 21
    PHASE = 22
    SETTLED = 23
    LINE = 24
    REGISTRATION = 25
    SUPPLY = 26
    CLAIM = 27
    ROUTE = 28
    OFFER = 29
    TOPIC = 30
    RECEIPT = 31
    CALL = 32
    QUERY = 33
    ANSWER = 34
    CONSUMED = 35
    # Only a ring uses these.
    REDIRECT = 36
    STANDING = 37
    BALLOT = 38
    HOLDINGS = 39
    FETCH = 40
    COPY = 41
    AMENDMENT = 42
    STATE = 43
    PROBE = 44
    HELD = 45
    # Only the brokers of a network send this.
    INCARNATION = 46
    # Only a ring uses this.
    CAPACITY = 47
    # Each of these needs the capability of the same name.
    REPAIR = 48
    IDLE_PROBE = 49
    # These need the capability GROUPS.
    JOIN = 50
    SETTLEMENT = 51
    # Only the brokers of a network send these, and they need the capability BACKLOGS.
    IDENTITY = 52
    BACKLOG_QUERY = 53
    BACKLOG_INTEREST = 54
    GIVE_UP = 55


# These travel alone and outside a connection's datagram numbering.
UNNUMBERED: Final = frozenset({Kind.RTS, Kind.CTS, Kind.RESET, Kind.CHALLENGE, Kind.RESPONSE})

# Flags are plain integers because IntFlag arithmetic is too slow for every packet.
FROM_LISTENER: Final = 0x01
FRAGMENT: Final = 0x02
RETRANSMISSION: Final = 0x04
SEQUENCED: Final = 0x08
SEALED: Final = 0x10
TAGGED: Final = 0x20  # a sealed datagram's last packet, which ends with the tag
STAMPED: Final = 0x40  # a fragment that has a send stamp
TAG_SIZE: Final = 16
# In the compact form, the upper three bits mean these instead.
ACK_LATER: Final = 0x20  # another datagram follows soon, so one ACK can serve both
REDUNDANT: Final = 0x40  # a copy of a record, sent before anything is known to be lost
ABRIDGED: Final = 0x80  # a PUBLICATION in the form of `abridged.py`

# A send stamp is the sender's clock since the handshake. It wraps after 35 minutes.
STAMPS_PER_SECOND: Final = 8000
STAMP_BITS: Final = 24
STAMP_MASK: Final = (1 << STAMP_BITS) - 1

HEADER: Final = Struct("type" / Int8ub, "sequence" / Int8ub, "topic" / Int32ub)

EXTENSION: Final = Struct(
    "connection" / Int64ub,
    "number" / Int64ub,
    "sequence_high" / Int32ub,
    "flags" / Int8ub,
    "length" / Int16ub,  # of all that follows this field in the packet
)

# This follows the extension if SEQUENCED is set. It is outside the record, so a retransmission can update it.
AGE: Final = Struct("age_us" / Int64ub)

# This follows the age if FRAGMENT is set. Byte offsets let a sender cut a record anew when the path shrinks.
FRAGMENT_POSITION: Final = Struct("offset" / Int32ub, "total" / Int32ub)

# This follows the fragment's offset and total if STAMPED is set.
STAMP: Final = Struct("stamp" / Int32ub)
