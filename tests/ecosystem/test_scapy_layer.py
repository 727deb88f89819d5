import pytest
from scapy.layers.inet import IP, UDP
from scapy.packet import Raw

from pubsub_udp import scapy_layer as layer
from pubsub_udp.scapy_layer import Classic, Datagram, PubSub, Windowed
from pubsub_udp.wire import control
from pubsub_udp.wire.ack import Ack, ack_in, encode_ack
from pubsub_udp.wire.batch import HAS_ATTRIBUTES, Contents, encode_batch
from pubsub_udp.wire.classic import ClassicPacket, encode_classic
from pubsub_udp.wire.datagram import decode_datagram, encode_plain, encode_record
from pubsub_udp.wire.header import FRAGMENT, Kind
from pubsub_udp.wire.packet import IS_COMPACT
from tests.capture.building import ip_packet
from tests.capture.traffic import broker_traffic


def test_real_traffic_is_read_as_the_wire_reads_it_and_built_again_from_its_fields():
    for sent in broker_traffic():
        datagram = IP(ip_packet(*sent[1:]))[Datagram]
        decoded = decode_datagram(sent.payload)
        for ours, theirs in zip(decoded.packets, datagram.packets, strict=True):
            flags = ours.flags & ~IS_COMPACT | decoded.from_listener
            assert (theirs.type & 0x7F, theirs.topic, theirs.flags) == (ours.kind, ours.topic, flags)
            assert (theirs.age_us or 0, bytes(theirs.payload)) == (ours.age_us, ours.body)
            if ours.body:
                assert isinstance(theirs.payload, Raw if ours.flags & FRAGMENT else layer.BODIES[ours.kind])
            if ours.kind == Kind.ACK:
                assert theirs[layer.Ack].largest == ack_in(ours).largest
            theirs.length = None
        datagram.clear_cache()
        assert bytes(datagram) == sent.payload


def test_lengths_counts_and_the_type_are_filled_in():
    batch = layer.Publication(stream=9, first=1, publisher="probe", payloads=[b"ab", b"", b"c"])
    batch.options, batch.attributes = HAS_ATTRIBUTES, [b"{}", b"", b'{"p":1}']
    built = bytes(Windowed(topic=1, connection=7, number=2, flags="SEQUENCED", age_us=5) / batch)
    body = encode_batch(9, 1, 0, b"probe", Contents(batch.payloads, batch.attributes))
    assert built == encode_record(Kind.PUBLICATION, 1, 0, 7, 2, 0, 5, body)
    assert PubSub(built)[layer.Publication].payloads == [b"ab", b"", b"c"]


def test_lists_may_be_long():
    cursors = [control.Cursor(stream, 6) for stream in range(300)]
    body = control.SUBSCRIPTION.encode(control.Subscribe(1, 2, ["a/+", "b"], cursors=cursors))
    subscription = layer.Subscription(body)
    assert subscription.patterns == [b"a/+", b"b"]
    assert [(cursor.stream, cursor.reached) for cursor in subscription.cursors] == cursors


@pytest.mark.parametrize("kind", control.REQUEST_CODECS)
def test_a_request_built_by_scapy_is_one_that_the_wire_decodes(kind):
    assert control.REQUEST_CODECS[kind].decode(bytes(layer.BODIES[kind](request=77))).request == 77


def test_unknown_types_and_trailing_fields_stay_with_their_packet():
    ack = encode_plain(Kind.ACK, 0, 7, 1, 0, encode_ack(Ack(1, 0, 0, 1, [(1, 2)])) + b"newer")
    first, second = PubSub(ack + encode_plain(63, 0, 7, 1, 0, b"new")).packets
    assert (first[Raw].load, second[Raw].load) == (b"newer", b"new")


@pytest.mark.parametrize("padded", [True, False])
def test_the_classic_dialect_is_read_on_a_port_once_that_is_bound(padded):
    payload = encode_classic(ClassicPacket(Kind.CREATION, 3, 4, b"weather"), padded)
    frame = ip_packet(("10.0.0.1", 41000), ("10.0.0.2", 41001 + padded), payload)
    assert Classic not in IP(frame)
    layer.bind_port(41001 + padded)
    packet = IP(frame)[Classic]
    assert (packet.type, packet.sequence, packet.topic, packet.text) == (Kind.CREATION, 3, 4, b"weather")
    built = UDP() / Classic(type="CREATION", sequence=3, topic=4, text="weather")
    assert (built.dport, bytes(built.payload)) == (50003, payload.rstrip(b"\0"))
