"""Captures written datagram by datagram with the wire's encoders, so that every figure is known."""

from pubsub_udp.wire.ack import Ack, encode_ack
from pubsub_udp.wire.batch import Contents, encode_batch
from pubsub_udp.wire.control import CREATION, GAP, Creation, GapNotice, GapReason
from pubsub_udp.wire.datagram import Packet, encode_plain, encode_record
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts, Verdict
from pubsub_udp.wire.header import FROM_LISTENER, Kind
from pubsub_udp.wire.runs import encode_run
from tests.capture.building import EPOCH_NS, ip_packet, write_pcap

CLIENT, BROKER = "10.0.0.2", "10.0.0.1"
CONNECTION = 0x9F3C_5A7E_11D2_B804
STREAM = 0xFEDC_BA98_7654_3210


def batch(first, count=1, size=8, delays_us=(), stream=STREAM, previous=None):
    return encode_batch(
        stream, first, previous or first - 1, b"publisher", Contents([bytes(size)] * count, (), delays_us)
    )


def gap(first, last, missed=None):
    return GAP.encode(GapNotice(GapReason.OVERFLOW, STREAM, first, last, missed or last - first + 1))


class Side:
    """What one end of a connection sends. Times are milliseconds at the capture point."""

    def __init__(self, script, from_listener):
        self._script = script
        self._flags = FROM_LISTENER if from_listener else 0

    def send(self, ms, payload):
        ends = (self._script.client_address, (BROKER, 50003))
        frame = ip_packet(*(ends[::-1] if self._flags else ends), payload)
        self._script.frames.append((EPOCH_NS + round(ms * 1e6), frame))

    def plain(self, ms, number, kind=Kind.HEARTBEAT, body=b"", flags=0):
        self.send(ms, encode_plain(kind, 0, self._script.connection, number, self._flags | flags, body))

    def ack(self, ms, number, arrived, floor=1, received=None, duplicated=0, held_us=0):
        ranges = []
        for one in sorted(one for one in arrived if one >= floor):
            start = ranges.pop()[0] if ranges and ranges[-1][1] == one else one
            ranges.append((start, one + 1))
        ack = Ack(received or len(arrived), duplicated, held_us, floor, ranges)
        self.plain(ms, number, Kind.ACK, encode_ack(ack))

    def record(self, ms, number, sequence, body, kind=Kind.PUBLICATION, age_ms=0, flags=0, topic=1):
        connection, age_us = self._script.connection, round(age_ms * 1000)
        self.send(
            ms, encode_record(kind, topic, sequence, connection, number, self._flags | flags, age_us, body)
        )

    def name(self, ms, number, name, topic=1):
        self.record(ms, number, 0, CREATION.encode(Creation(name)), Kind.CREATION, topic=topic)

    def run(self, ms, number, sequence, body, start=0, end=None, piece_size=1355, age_ms=0, flags=0):
        """Fragments of one record in one frame, as segmentation offload shows them."""
        flags, age_us = self._flags | flags, round(age_ms * 1000)
        fragment = Packet(Kind.PUBLICATION, 1, sequence, flags, age_us, start, len(body), body[start:end])
        self.send(ms, encode_run(self._script.connection, number, fragment, piece_size))


class Script:
    def __init__(self, connection=CONNECTION, port=40000):
        self.connection = connection
        self.client_address = (CLIENT, port)
        self.frames = []
        self.client, self.broker = Side(self, False), Side(self, True)

    def rts(self, ms, attempt, name="probe", instance=7):
        self.client.plain(ms, attempt, Kind.RTS, RTS.encode(Rts(name, instance, 1000, 1 << 20, 64)))

    def cts(self, ms, attempt, verdict):
        self.broker.plain(ms, attempt, Kind.CTS, CTS.encode(Cts(verdict)))

    def shake_hands(self, name="probe", instance=7):
        for attempt, verdict in enumerate([Verdict.RETRY, Verdict.ACCEPT], 1):
            self.rts(-10 + 2 * attempt, attempt, name, instance)
            self.cts(-9 + 2 * attempt, attempt, verdict)
        return self

    def write(self, path, **options):
        return write_pcap(path, sorted(self.frames, key=lambda frame: frame[0]), **options)
