"""Provides packets of every sort that sealing tells apart. Whatever has to be hidden contains SECRET."""

from pubsub_udp.transport.noise import TransportCipher
from pubsub_udp.wire import control
from pubsub_udp.wire.abridged import Abridger
from pubsub_udp.wire.ack import Ack, encode_compact_ack
from pubsub_udp.wire.batch import Contents, DeliveryOptions, encode_batch
from pubsub_udp.wire.header import ABRIDGED, FRAGMENT, REDUNDANT, Kind
from pubsub_udp.wire.packet import Packet
from pubsub_udp.wire.runs import encode_run
from tests.wire.compact_samples import datagram, notice, record

CIPHER = TransportCipher(bytes(range(32)))
SECRET = b"SECRET"
DELAYS = bytes.fromhex("00000000 0d0e0f10")
STREAM = 0x1112131415161718
HANDLING = DeliveryOptions(5, "a SECRET recipient")
BATCH = encode_batch(
    STREAM, 5, 4, b"SECRET name", Contents([SECRET] * 2, [b'{"SECRET":1}'] * 2, [0, 0x0D0E0F10]), HANDLING
)
READING = Abridger(1).abridge(encode_batch(STREAM, 5, 2, SECRET, Contents([SECRET], [SECRET]), HANDLING))
ACK_TOPIC, ACK_COUNT, ACK_BODY = encode_compact_ack(
    Ack(20, 3, 400, 1, [(1, 9), (11, 23)], [(7, 300), (8, 9)])
)
ACK = notice(Kind.NAK, ACK_BODY, ACK_TOPIC, ACK_COUNT)
GAP = control.GAP.encode(control.GapNotice(1, STREAM, 3, 4, 2, "SECRET"))
# Each entry has a packet, and the parts of its body that stay readable.
PACKETS = {
    "batch": (record(Kind.PUBLICATION, BATCH), [BATCH[:28], DELAYS]),
    "abridged": (record(Kind.PUBLICATION, READING, flags=ABRIDGED), [READING[:11]]),
    "copy": (record(Kind.PUBLICATION, READING, 3, flags=ABRIDGED | REDUNDANT), [READING[:11]]),
    "first fragment": (record(Kind.PUBLICATION, BATCH[:-9], 0, 999, flags=FRAGMENT), [BATCH[:28], DELAYS]),
    "later fragment": (record(Kind.PUBLICATION, SECRET * 9, 70, 999, flags=FRAGMENT), []),
    "creation": (record(Kind.CREATION, control.CREATION.encode(control.Creation("SECRET"))), []),
    "gap": (record(Kind.GAP, GAP), [GAP[: control.GAP_HEAD.sizeof()]]),
    "credit": (notice(Kind.CREDIT, control.CREDIT.encode(0x2122232425), 1), [bytes.fromhex("2122232425")]),
    "repair": (notice(Kind.REPAIR, b"\xff\xfe\x03" + SECRET * 3), [b"\xff\xfe\x03"]),
    "heartbeat": (notice(Kind.HEARTBEAT), []),
}
EVERYTHING = datagram(ACK, *(packet for packet, _ in PACKETS.values()), stamp=77, number=300)


def stamped(body, offset=0):
    return encode_run(9, 4, Packet(Kind.PUBLICATION, 1, 2, 0, 30, offset, 999, body), 999, stamp=77)
