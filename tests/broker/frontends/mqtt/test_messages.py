"""MQTT, native and classic clients share one set of topics, with MQTT's options and properties."""

import json
from random import Random

import pytest

from pubsub_udp.client.classic import ClassicClient
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.mqtt_client import MqttMessage
from pubsub_udp.wire.header import DEFAULT_PORT, MAX_MESSAGE
from pubsub_udp.wire.mqtt.packets import V3, V5
from pubsub_udp.wire.mqtt.properties import Property
from pubsub_udp.wire.mqtt.reasons import Reason
from tests.broker.frontends.mqtt.sites import (
    Site,
    counted,
    everywhere,
    gaps_of,
    in_both_versions,
    payloads_of,
)


@everywhere
@in_both_versions
def test_a_message_arrives_at_the_lower_of_the_two_qos(shape, version):
    site = Site(shape)
    services = [site.listener(qos=qos, name=f"s{qos}", version=version) for qos in range(3)]
    device = site.device(version=version)
    for qos in range(3):
        site.publish(device, "t/a", *counted(40, 40 * qos), qos=qos)
    for most, service in enumerate(services):
        assert service.payloads == counted(120)
        assert [each.qos for each in service.messages[::40]] == [min(most, qos) for qos in range(3)]


@everywhere
def test_native_and_mqtt_clients_hear_each_other_with_attributes(shape):
    site = Site(shape)
    service, reader = site.listener(qos=2), site.client("n", "a").subscribe("t/#", where='unit = "C"')
    device = site.device()
    site.publish(
        device, "t/a", b"21", user=[("unit", "C")], content_type="text/plain", correlation_data=b"\xff"
    )
    site.publish(device, "t/a", b"70", user=[("unit", "F")])
    site.publisher.publish("t/b", [b"22"], attributes={"unit": "C", "floor": 3, "$response_topic": "r"})
    site.run_for(0.5)
    assert [(each.publisher, each.payload) for each in reader.messages] == [("device1", b"21"), ("p", b"22")]
    assert reader.messages[0].attributes == {
        "unit": "C",
        "$content_type": "text/plain",
        "$correlation_data": "/w==",
    }
    assert service.payloads == [b"21", b"70", b"22"]
    assert service.messages[2].properties == {
        Property.USER: [("unit", "C"), ("floor", "3")],
        Property.RESPONSE_TOPIC: "r",
    }


def test_classic_and_mqtt_clients_hear_each_other():
    site = Site()
    node = ClassicClient(ClientSettings(name="old"), [("a", DEFAULT_PORT)], Random(0))
    classic = SimulatedClient(site, node, ("old", 1))
    classic.outcome(node.create_topic("t/a", site.now))
    service, reader = site.listener(), classic.subscribe("t/a")
    site.publish(site.device(), "t/a", b"new")
    classic.publish("t/a", [b"old"])
    site.run_for(0.5)
    assert service.payloads == reader.payloads == [b"new", b"old"]


@everywhere
def test_properties_arrive_unchanged_with_their_order_and_repeats(shape):
    site, pairs = Site(shape), [("b", "1"), ("a", "2"), ("b", "3"), ("$content_type", "x"), ("", "")]
    service, old = site.listener(), site.listener(name="old", version=V3)
    sent = {"payload_format": 1, "content_type": "é", "response_topic": "r/1", "correlation_data": b"\0\xff"}
    site.publish(site.device(), "t/a", b"x", user=pairs, **sent)
    expected = {Property[name.upper()]: value for name, value in sent.items()} | {Property.USER: pairs}
    assert service.messages[0].properties == expected and old.payloads == [b"x"]


@pytest.mark.parametrize("shape", ["alone", "routed"])
def test_one_clients_messages_keep_their_order_across_topics(shape):
    site = Site(shape)
    service, device = site.listener(), site.device()
    for number, payload in enumerate(counted(200)):
        device.publish(MqttMessage(f"t/{number % 7}", payload, 1))
    site.run_for(2)
    for topic in range(7):
        assert [each.payload for each in service.messages if each.topic == f"t/{topic}"] == counted(200)[
            topic::7
        ]
    assert shape != "alone" or service.payloads == counted(200)


@everywhere
def test_retained_messages_follow_the_subscriptions_options(shape):
    site = Site(shape)
    device, service = site.device(), site.mqtt("service")
    site.publish(device, "t/a", b"old", b"kept", retain=True)
    site.publish(device, "t/b", b"cleared", b"", retain=True)
    for handling, count in ((2, 0), (1, 0), (0, 1), (0, 2)):
        site.subscribe(service, "t/+", retain_handling=handling)
        site.run_for(0.3)
        assert [(each.payload, each.retain) for each in service.messages] == [(b"kept", True)] * count
    as_published = site.mqtt("other")
    site.subscribe(as_published, "t/a", retain_as_published=True, retain_handling=1)
    site.publish(device, "t/a", b"live", retain=True)
    assert not service.messages[-1].retain
    assert [(each.payload, each.retain) for each in as_published.messages] == [
        (b"kept", True),
        (b"live", True),
    ]
    reader = site.client("n", "a").subscribe("t/#", retained=True)
    site.run_for(0.5)
    assert reader.payloads == [b"live"]


@everywhere
def test_overlapping_filters_give_one_copy_with_every_identifier_and_the_highest_qos(shape):
    site = Site(shape)
    service = site.mqtt("service", expiry=60)
    site.subscribe(service, "t/#", 0, identifier=7), site.subscribe(service, "t/+", 2, identifier=300)
    site.publish(site.device(), "t/a", *counted(50), qos=2)
    site.run_for(1)
    assert service.payloads == counted(50) and {each.qos for each in service.messages} == {2}
    assert sorted(service.messages[0].properties[Property.SUBSCRIPTION_IDENTIFIER]) == [7, 300]


@everywhere
def test_no_local_and_unsubscribing(shape):
    site = Site(shape)
    client = site.mqtt("c")
    site.subscribe(client, "t/a", no_local=True), site.subscribe(client, "t/b")
    site.publish(client, "t/a", b"own"), site.publish(site.device(), "t/a", b"other")
    site.publish(client, "t/b", b"echo")
    for code in (Reason.SUCCESS, Reason.NO_SUBSCRIPTION_EXISTED):
        assert site.response(client, lambda: client.subscribe("t/b", None)).code == code
    site.publish(client, "t/b", b"late")
    assert client.payloads == [b"other", b"echo"]


def test_topic_aliases_work_in_both_directions():
    site = Site()
    service, device = site.listener(topic_alias_maximum=1), site.device()
    site.publish(device, "t/a", b"0", topic_alias=9), site.publish(device, "t/b", b"1")
    site.publish(device, "", b"2", topic_alias=9), site.publish(device, "t/b", b"3", topic_alias=9)
    site.publish(device, "", b"4", topic_alias=9)
    shown = [(each.topic, each.properties.get(Property.TOPIC_ALIAS)) for each in service.messages]
    assert shown == [("t/a", 1), ("t/b", None), ("t/a", 1), ("t/b", None), ("t/b", None)]


@everywhere
def test_a_message_expires_while_its_subscriber_is_away(shape):
    site = Site(shape)
    service, device = site.listener(expiry=600), site.device()
    site.leave(service)
    (
        site.publish(device, "t/a", b"stale", message_expiry=5),
        site.publish(device, "t/a", b"fresh", message_expiry=60),
    )
    site.run_for(10)
    site.connect(service), site.run_for(1)
    (fresh,) = (each for each in service.messages if each.topic == "t/a")
    assert fresh.payload == b"fresh" and fresh.properties[Property.MESSAGE_EXPIRY] == 50
    assert gaps_of(service) == [{"topic": "t/a", "publisher": "device1", "reason": "ttl expired", "count": 1}]


@everywhere
def test_a_client_gets_no_more_than_its_receive_maximum(shape):
    site = Site(shape)
    service = site.listener(receive_maximum=3, expiry=60)
    service.acknowledges = False
    site.publish(site.device(), "t/a", *counted(10))
    assert service.payloads == counted(3)
    site.lose(service)
    service.acknowledges = True
    site.connect(service), site.run_for(1)
    assert service.payloads == counted(3) + counted(10)
    assert [each.is_duplicate for each in service.messages[3:7]] == [True, True, True, False]


def test_what_a_client_cannot_take_is_a_gap():
    site = Site()
    service = site.listener(maximum_packet_size=200)
    site.publish(site.device(), "t/a", bytes(300), b"small")
    site.publisher.publish("t/\n", [b"x"])
    site.run_for(0.5)
    assert payloads_of(service) == [b"small"]
    assert [(each["reason"], each["count"]) for each in gaps_of(service)] == [
        ("too large for the client", 1),
        ("not an MQTT topic", 1),
    ]
    assert site.has_logged("missed 1 message(s) on 't/a': too large for the client")


def test_a_stalled_subscriber_holds_a_publisher_back_and_is_then_told_its_exact_gap():
    site = Site(queue_bytes=100_000)
    service, device = site.listener(), site.device()
    service.socket.is_reading = False
    for _ in range(600):
        device.publish(MqttMessage("t/a", bytes(1000), 1))
    site.run_for(2)
    assert not device.is_flushed
    site.run_until(lambda: device.is_flushed)
    service.socket.is_reading = True
    service.socket.service()
    site.run_for(2)
    missed = sum(each["count"] for each in gaps_of(service))
    assert missed and missed + len(payloads_of(service)) == 600


@everywhere
def test_the_largest_message_passes(shape):
    site = Site(shape)
    service = site.listener()
    size = MAX_MESSAGE if shape == "alone" else 300_000
    site.publish(site.device(), "t/a", bytes(size), b"")
    site.run_until(lambda: len(service.messages) == 2)
    assert service.payloads == [bytes(size), b""]


@everywhere
def test_a_shared_subscription_is_a_group_that_native_workers_can_join(shape):
    site = Site(shape)
    members = [site.listener("$share/g/t/#", name=f"m{number}") for number in range(2)]
    worker, device = site.worker(), site.device()
    for payload in counted(60):
        site.publish(device, "t/a", payload)
    shares = [*(each.payloads for each in members), [each.payload for each in worker.done]]
    assert all(shares) and sorted((each for share in shares for each in share), key=int) == counted(60)


@everywhere
def test_what_a_lost_member_has_not_acknowledged_goes_to_another(shape):
    site = Site(shape)
    stuck = site.listener("$share/g/t/#", name="stuck")
    stuck.acknowledges = False
    site.publish(site.device(), "t/a", *counted(10))
    other = site.listener("$share/g/t/#", name="other")
    site.lose(stuck), site.run_for(2)
    assert stuck.payloads and sorted(other.payloads) == counted(10)


@everywhere
def test_a_shared_subscription_waits_for_a_persistent_member(shape):
    site = Site(shape, grace=2)
    member = site.listener("$share/g/t/#", expiry=60)
    site.leave(member), site.run_for(10)
    site.publish(site.device(), "t/a", *counted(5))
    site.run_for(10), site.connect(member), site.run_for(2)
    assert sorted(member.payloads) == counted(5)
    site.response(member, lambda: member.subscribe("$share/g/t/#", None))
    site.run_for(10)
    assert not any(site.status(name).get("groups") or site.status(name).get("durable") for name in site.names)


@everywhere
def test_status_and_trace_show_mqtt_clients(shape):
    site = Site(shape)
    site.listener(version=V3)
    trace = [site.client(f"trace {name}", name).subscribe("$trace") for name in site.names]
    site.publish(site.device(version=V5), "t/a", b"x")
    status = site.status("a")
    (row,) = (each for each in status["clients"] if each["name"] == "service")
    assert (row["protocol"], row["address"]) == ("mqtt 3.1.1", "service:1") and status["mqtt"]["sent"] == 1
    events = [json.loads(payload) for reader in trace for payload in reader.payloads]
    assert any(each.get("to") == "service" and "device1" in each.values() for each in events)
