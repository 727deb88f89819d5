"""A faulty or forbidden MQTT client is refused with the reason, and disturbs nobody."""

import pytest

from pubsub_udp.broker.frontends.mqtt.connection import CONNECT_TIME, LOST_TIME, STALL_TIME
from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.sim.mqtt_client import MqttMessage
from pubsub_udp.sim.mqtt_packets import encode_connect
from pubsub_udp.wire.mqtt.connect import Connect, Will
from pubsub_udp.wire.mqtt.packets import V3, V5, PacketType, encode_packet
from pubsub_udp.wire.mqtt.properties import Property
from pubsub_udp.wire.mqtt.reasons import Reason
from tests.broker.frontends.mqtt.sites import Site, counted, everywhere, gaps_of, payloads_of
from tests.keys import MASTER, key

SENSOR = key("sensor", publish=("t/own/#",), subscribe=("t/own/#",), names=("sensor-*",))
CONNECT = encode_connect(V5, Connect("c", True, 0, {}, None, None, None))


def with_keys(shape):
    return Site(shape, secret=MASTER.secret, keys=Keyring([MASTER, SENSOR]))


@pytest.mark.parametrize(
    ("packet", "reason"),
    [
        (b"\0\0", Reason.MALFORMED_PACKET),
        (b"\x30\xff\xff\xff\xff\x01", Reason.MALFORMED_PACKET),
        (b"\x30\xff\xff\xff\x7f", Reason.PACKET_TOO_LARGE),
        (b"\x82\xff\xff\x7f", Reason.PACKET_TOO_LARGE),
        (b"\x36\x06\0\1t\0\1\0", Reason.MALFORMED_PACKET),
        (b"\x32\x06\0\1t\0\0\0", Reason.MALFORMED_PACKET),
        (b"\x30\x04\0\1\xff\0", Reason.MALFORMED_PACKET),
        (b"\x30\x04\0\1\0\0", Reason.MALFORMED_PACKET),
        (b"\x30\x04\0\1#\0", Reason.TOPIC_NAME_INVALID),
        (b"\x30\x06\0\1t\2\x0b\1", Reason.MALFORMED_PACKET),
        (b"\x30\x08\0\1t\4\1\0\1\0", Reason.PROTOCOL_ERROR),
        (b"\x30\x07\0\1t\3\x23\0\0", Reason.TOPIC_ALIAS_INVALID),
        (b"\x30\x06\0\0\3\x23\0\1", Reason.PROTOCOL_ERROR),
        (b"\x80\x07\0\1\0\0\1t\0", Reason.MALFORMED_PACKET),
        (b"\x82\x03\0\1\0", Reason.PROTOCOL_ERROR),
        (b"\x82\x07\0\1\0\0\1t\3", Reason.MALFORMED_PACKET),
        (b"\xc0\1\0", Reason.MALFORMED_PACKET),
        (b"\xe0\7\0\5\x11\0\0\0\1", Reason.PROTOCOL_ERROR),
        (b"\xf0\0", Reason.PROTOCOL_ERROR),
        (CONNECT, Reason.PROTOCOL_ERROR),
    ],
)
def test_a_faulty_packet_closes_its_connection_with_the_reason(packet, reason):
    site = Site()
    service, device = site.listener(), site.device()
    device.publish(MqttMessage("t/a", b"before"))
    kind, code, properties = site.response(device, lambda: device.send(packet))
    assert (kind, code) == (PacketType.DISCONNECT, reason) and site.has_logged(
        properties[Property.REASON_STRING]
    )
    site.publish(site.device(), "t/a", b"after")
    assert device.socket is None and service.payloads == [b"before", b"after"]


@pytest.mark.parametrize(
    ("data", "answer", "words"),
    [
        (b"\xc0\0", b"", "not an MQTT CONNECT"),
        (b"\x10\x0f\0\6MQIsdp\3\2\0\0\0\1c", b"\x20\2\0\1", "set it to MQTT 3.1.1 or 5"),
        (b"\x10\x0c\0\4MQTT\4\0\0\0\0\0", b"\x20\2\0\2", "needs a client identifier"),
        (b"\x10\x0c\0\4MQTT\4\3\0\0\0\0", b"", "flags contradict"),
        (
            encode_connect(V3, Connect("c" * 256, True, 0, {}, None, None, None)),
            b"\x20\2\0\2",
            "the limit is 255",
        ),
    ],
)
def test_a_faulty_connect_is_refused(data, answer, words):
    site = Site()
    _, received = site.raw(data)
    assert b"".join(received) == answer and received[-1] == b"" and site.has_logged(words)


@pytest.mark.parametrize(
    ("data", "limit", "words"),
    [
        (b"", CONNECT_TIME, "no CONNECT within 10 s"),
        (CONNECT[:-1], CONNECT_TIME, "no CONNECT within 10 s"),
        (CONNECT + b"\x30\x10", STALL_TIME, "stalled inside a packet"),
    ],
)
def test_a_stalled_connection_is_closed_at_its_limit(data, limit, words):
    site = Site()
    _, received = site.raw(data, wait=limit - 0.1)
    assert b"" not in received
    site.run_for(0.2)
    assert received[-1] == b"" and site.has_logged(words)


def test_a_client_that_never_reads_is_closed():
    site = Site()
    service = site.listener(qos=0)
    service.socket.is_reading = False
    site.publish(site.device(), "t/a", *[bytes(1000)] * 200), site.run_for(STALL_TIME)
    assert site.has_logged("it has stopped reading")
    context = site.brokers["a"].mqtt.context
    assert (context.input_bytes, context.output_bytes, site.brokers["a"].counters().queued_bytes) == (0, 0, 0)


def test_a_packet_may_come_a_byte_at_a_time():
    site = Site()
    service = site.listener()
    site.raw(*(bytes([each]) for each in CONNECT + b"\x30\x07\0\3t/a\0x"))
    assert service.payloads == [b"x"]


def test_what_comes_before_a_hang_up_is_published_even_without_waiting_for_the_connack():
    site = Site("store")
    service = site.listener()
    socket, _ = site.raw(CONNECT + b"\x30\x07\0\3t/a\0x" * 1000, wait=0)
    socket.close(), site.run_for(1)
    assert service.payloads == [b"x"] * 1000


def test_a_client_that_exceeds_the_receive_maximum_is_closed():
    site = Site()
    device = site.device()
    device.socket.is_reading = False
    device.send(b"".join(b"\x34\x06\0\1t" + number.to_bytes(2) + b"\0" for number in range(1, 1026)))
    site.run_for(0.1)
    assert site.status("a")["mqtt"]["closed"] == {"receive maximum exceeded": 1}


def test_half_sent_large_packets_are_limited_together():
    site = Site(total_reassembly_bytes=500_000)
    start = encode_packet(PacketType.PUBLISH, bytes(1 << 20))[:200_000]
    devices = [site.device() for _ in range(3)]
    for device in devices:
        device.send(start), site.run_for(0.1)
    assert [each.is_connected for each in devices] == [True, True, False]
    assert devices[2].responses[-1].code == Reason.QUOTA_EXCEEDED


def test_connections_count_against_max_clients():
    site = Site(max_clients=3)
    site.run_for(1)
    assert [site.device().is_connected for _ in range(3)] == [True, True, False]


@everywhere
def test_a_message_that_the_broker_refuses_is_never_acknowledged_as_taken(shape):
    site = Site(shape, strict_topics=True, total_retained_bytes=2000)
    site.publisher.outcome(site.publisher.node.create_topic("t/a", site.now))
    service, device, old = (
        site.listener(),
        site.device(request_problem_information=1),
        site.device(version=V3),
    )
    for topic, payload in (
        ("t/a", b"0"),
        ("t/none", b"x"),
        ("t/" + "x" * 300, b"x"),
        ("$x", b"x"),
        ("t/a", b"1"),
    ):
        device.publish(MqttMessage(topic, payload, 1))
    site.publish(device, "t/a", bytes(3000), retain=True), site.publish(device, "t/a", b"2")
    codes = [0, *[Reason.TOPIC_NAME_INVALID] * 3, 0, Reason.QUOTA_EXCEEDED, 0]
    assert [code for _, code in device.answered] == codes and service.payloads == counted(3)
    assert device.responses[2].properties == {Property.REASON_STRING: "there is no topic 't/none'"}
    site.publish(old, "t/none", b"x")
    assert old.socket is None and not old.answered


@everywhere
def test_a_key_is_needed_and_its_rights_apply(shape):
    site = with_keys(shape)
    wrong = Key(name="sensor", secret=bytes(32))
    for name, login, reason in [
        ("sensor-1", None, Reason.NOT_AUTHORIZED),
        ("sensor-1", wrong, Reason.BAD_USER_NAME_OR_PASSWORD),
        ("admin", SENSOR, Reason.NOT_AUTHORIZED),
    ]:
        assert site.mqtt(name, key=login).responses[0].code == reason
    foreign_will = Will("t/other", b"", 0, False, {})
    assert site.mqtt("sensor-1", key=SENSOR, will=foreign_will).responses[0].code == Reason.NOT_AUTHORIZED
    sensor = site.mqtt("", key=SENSOR)
    assert sensor.responses[0].properties[Property.ASSIGNED_CLIENT_IDENTIFIER].startswith("sensor-")
    for text in ("#", "$share/g/t/#", "$trace", "$mqtt/#"):
        assert site.subscribe(sensor, text) == Reason.NOT_AUTHORIZED
    assert site.subscribe(sensor, "t/own/+") == site.subscribe(sensor, "$share/g/t/own/b") == 1
    site.publish(sensor, "t/other", b"no"), site.publish(sensor, "t/own/a", b"yes")
    assert [code for _, code in sensor.answered] == [Reason.NOT_AUTHORIZED, 0] and sensor.payloads == [b"yes"]


@everywhere
def test_another_key_cannot_take_a_session_or_its_name(shape):
    other = key("other", subscribe=("#",))
    site = Site(shape, secret=MASTER.secret, keys=Keyring([MASTER, other, key("one", subscribe=("#",))]))
    service = site.listener(expiry=60, key=key("one"))
    assert site.mqtt("service", key=other, expiry=60).responses[0].code == Reason.NOT_AUTHORIZED
    site.leave(service), site.publish(site.device(key=MASTER), "t/a", b"private")
    intruder = site.mqtt("service", key=other, expiry=60)
    site.leave(intruder), site.connect(service), site.run_for(1)
    assert (intruder.sessions_present, intruder.payloads, service.payloads) == ([False], [], [b"private"])


@everywhere
def test_new_keys_apply_to_a_client_that_is_connected_or_away(shape):
    site = with_keys(shape)
    here, away = (site.listener("t/own/#", name=f"sensor-{n}", key=SENSOR, expiry=60) for n in range(2))
    site.leave(away)
    for broker in site.brokers.values():
        broker.set_keys(Keyring([MASTER, key("sensor", names=("sensor-*",))]), site.now)
    site.run_for(2), site.publish(site.device(key=MASTER), "t/own/a", b"secret")
    for client in (here, away):
        assert client.socket is None
        site.connect(client), site.run_for(1)
        assert not payloads_of(client) and "may not subscribe" in gaps_of(client)[0]["reason"]
    for broker in site.brokers.values():
        broker.set_keys(Keyring([MASTER]), site.now)
    site.run_for(3)
    assert here.responses[-1][:2] == (PacketType.DISCONNECT, Reason.NOT_AUTHORIZED)


def test_sessions_that_are_away_count_against_max_durable():
    site = Site(max_durable=2)
    first, second = (site.listener(name=name, expiry=60) for name in ("first", "second"))
    site.leave(first), site.leave(second)
    assert site.mqtt("third", expiry=60).responses[0].code == Reason.QUOTA_EXCEEDED
    assert site.mqtt("clean").is_connected and site.connect(first).code == Reason.SUCCESS


def test_a_mosquitto_bridge_is_admitted_and_does_not_get_its_own_messages_back():
    site, state = Site(), Will("$SYS/broker/connection/b/state", b"0", 1, True, {})
    bridge = site.mqtt("bridge", version=V3)
    bridge.send = lambda data: bridge.socket.send(data.replace(b"MQTT\x04", b"MQTT\x84"))
    site.leave(bridge), site.connect(bridge, will=state), site.subscribe(bridge, "t/#")
    site.publish(bridge, state.topic, b"1"), site.publish(bridge, "t/a", b"own")
    site.publish(site.device(), "t/a", b"other", retain=True)
    assert [(each.payload, each.retain) for each in bridge.messages] == [(b"other", True)]
    assert site.has_logged("had a message refused: the topic '$SYS")


def test_a_client_that_ignores_the_receive_maximum_at_qos_1_is_served():
    site = Site("store")
    service, device = site.listener(), site.device()
    device.socket.is_reading = False
    device.send(b"".join(b"\x32\x08\0\3t/a" + number.to_bytes(2) + b"\0" for number in range(1, 3001)))
    site.run_for(2)
    assert len(service.messages) == 3000


def test_a_failing_disk_stops_the_reading_of_requests_and_a_lost_client_is_given_up():
    site = Site("store")
    device = site.device(expiry=60)
    site.disks["a"].problem = "disk I/O error"
    device.send(b"\x62\2\0\1" * 10_000), site.run_for(1)
    assert site.brokers["a"].mqtt.context.input_bytes > 20_000
    site.lose(device), site.run_for(LOST_TIME + 1)
    assert (
        site.has_logged("its last packets could not be taken") and not site.status("a")["mqtt"]["connections"]
    )


def test_a_client_without_an_identifier_never_takes_a_devices_name():
    fixed = Key(name="d1", secret=bytes(32), publish=("#",), subscribe=("#",), names=("d1",))
    mixed = Key(name="d2", secret=b"2" * 32, publish=("#",), subscribe=("#",), names=("d2", "tool-*"))
    site = Site(keys=Keyring([fixed, mixed]))
    devices = [site.listener(name=each.name, key=each, expiry=60) for each in (fixed, mixed)]
    refusal = site.mqtt("", key=fixed).responses[0]
    assert refusal.code == Reason.CLIENT_IDENTIFIER_NOT_VALID and site.has_logged("only fixed names")
    tool = site.mqtt("", key=mixed)
    assert tool.responses[0].properties[Property.ASSIGNED_CLIENT_IDENTIFIER].startswith("tool-")
    site.publish(tool, "t/a", b"still there")
    assert [each.payloads for each in devices] == [[b"still there"]] * 2
