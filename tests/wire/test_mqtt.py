"""Our MQTT 5 codec agrees with that of the `mqtt5` package."""

import mqtt5
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.wire.mqtt.connect import decode_connect, version_of
from pubsub_udp.wire.mqtt.packets import (
    PACKET,
    PUBLISH,
    V5,
    PacketType,
    SubscriptionOptions,
    body_bounds,
    decode_filter_request,
    encode_acknowledgement,
    encode_connack,
    encode_disconnect,
    encode_filter_answer,
)
from pubsub_udp.wire.mqtt.properties import (
    OF_PUBLISH,
    OF_SUBSCRIBE,
    Property,
    decode_properties,
    encode_property,
)
from pubsub_udp.wire.mqtt.reasons import Reason

texts = st.text(
    st.characters(exclude_categories=["Cc", "Cs", "Cn"], exclude_characters="+#"), min_size=1, max_size=20
)
packet_ids = st.integers(1, 0xFFFF)
seconds = st.integers(1, 0xFFFF_FFFF)
pairs = st.lists(st.tuples(texts, texts), min_size=1, max_size=3)


def body_of(packet):
    begin, end = body_bounds(data := packet.write(), 0)
    assert end == len(data)
    return data[begin:]


def theirs(data):
    packet, size = mqtt5.read(memoryview(data))
    assert size == len(data)
    return packet


@given(
    texts,
    st.sampled_from([0, 100, 127, 128, 16383, 16384]),
    packet_ids,
    seconds,
    st.binary(max_size=9),
    pairs,
)
def test_a_publish_is_read_and_written_alike(topic, size, packet_id, expiry, correlation, user):
    packet = mqtt5.PublishPacket(
        topic,
        bytes(size),
        qos=mqtt5.QoS.EXACTLY_ONCE,
        packet_id=packet_id,
        message_expiry_interval=expiry,
        correlation_data=correlation,
        user_properties=user,
    )
    ours = PUBLISH[V5][2].decode(body_of(packet))
    assert (ours.topic, ours.packet_id, ours.payload) == (topic, packet_id, bytes(size))
    expected = {Property.MESSAGE_EXPIRY: expiry, Property.CORRELATION_DATA: correlation, Property.USER: user}
    assert decode_properties(ours.properties, OF_PUBLISH) == expected
    block = encode_property(Property.MESSAGE_EXPIRY, expiry) + encode_property(
        Property.CORRELATION_DATA, correlation
    )
    block += b"".join(encode_property(Property.USER, each) for each in user)
    assert theirs(PACKET.encode((0x34, PUBLISH[V5][2].encode(ours._replace(properties=block))))) == packet


@given(texts, texts, st.binary(max_size=9), st.booleans(), st.integers(0, 0xFFFF), seconds)
def test_a_connect_is_read_alike(name, topic, password, is_clean, keep_alive, expiry):
    will = mqtt5.Will(
        topic, payload=b"w", qos=mqtt5.QoS.AT_LEAST_ONCE, retain=True, will_delay_interval=expiry
    )
    options = {"clean_start": is_clean, "keep_alive": keep_alive, "session_expiry_interval": expiry}
    body = body_of(mqtt5.ConnectPacket(name, username=name, password=password, will=will, **options))
    ours_will = topic, b"w", 1, True, {Property.WILL_DELAY: expiry}
    expected = name, is_clean, keep_alive, {Property.SESSION_EXPIRY: expiry}, ours_will, name, password, False
    assert version_of(body) == V5 and decode_connect(body) == expected


@given(packet_ids, texts, st.booleans(), st.booleans(), st.integers(1, 268_435_455))
def test_a_subscribe_is_read_alike(packet_id, text, no_local, as_published, identifier):
    options = {"no_local": no_local, "retain_as_published": as_published}
    filters = [mqtt5.TopicFilter(text, max_qos=mqtt5.QoS.AT_LEAST_ONCE, **options)] * 2
    body = body_of(mqtt5.SubscribePacket(packet_id, filters, subscription_id=identifier))
    ours = decode_filter_request(V5, body, True)
    assert (ours.packet_id, ours.filters) == (packet_id, [(text, SubscriptionOptions(1, **options))] * 2)
    assert decode_properties(ours.properties, OF_SUBSCRIBE) == {Property.SUBSCRIPTION_IDENTIFIER: identifier}


@given(packet_ids, texts)
def test_the_brokers_answers_are_read_alike(packet_id, text):
    why, denied = encode_property(Property.REASON_STRING, text), Reason.NOT_AUTHORIZED
    assert theirs(encode_acknowledgement(PacketType.PUBREL, packet_id)) == mqtt5.PubRelPacket(packet_id)
    refusals = [
        theirs(encode_connack(V5, False, denied, why)),
        theirs(encode_disconnect(denied, why)),
        theirs(encode_acknowledgement(PacketType.PUBACK, packet_id, denied, why)),
    ]
    assert {(each.reason_code.name, each.reason_str) for each in refusals} == {("NOT_AUTHORIZED", text)}
    answer = theirs(encode_filter_answer(V5, PacketType.SUBACK, packet_id, [1, denied], why))
    assert (answer.packet_id, [each.value for each in answer.reason_codes]) == (packet_id, [1, denied])
