"""A session goes on from exchanges that were half done, with overlapping filters and retained messages."""

from copy import deepcopy

import pytest

from pubsub_udp.broker.log.storage import LOST_WRITES, Changes, Job
from pubsub_udp.sim.mqtt_client import MqttMessage
from pubsub_udp.sim.mqtt_packets import encode_connect
from pubsub_udp.wire.mqtt.connect import Will
from pubsub_udp.wire.mqtt.packets import FIRST_BYTE, PacketType, encode_acknowledgement
from pubsub_udp.wire.mqtt.properties import Property
from tests.broker.frontends.mqtt.sites import Site, counted, everywhere, gaps_of, payloads_of
from tests.broker.groups.pools import with_a_log


def receive_only(site, client, packet_ids, wait=1.0):
    """Answer some QoS 2 messages of a client that does not acknowledge, and then lose its socket."""
    for each in packet_ids:
        client.send(encode_acknowledgement(PacketType.PUBREC, each))
    site.run_for(wait), site.lose(client)
    client.acknowledges = True


@everywhere
@pytest.mark.parametrize("expiry", [0, 60])
def test_a_half_acknowledged_batch_is_not_repeated(shape, expiry):
    site = Site(shape)
    service = site.listener(qos=2, expiry=60)
    service.acknowledges = False
    site.publisher.publish("t/a", counted(6)), site.run_for(1), receive_only(site, service, (1, 2, 3))
    site.connect(service, properties={Property.SESSION_EXPIRY: expiry}), site.run_for(2)
    assert service.payloads == counted(6)


@with_a_log
def test_a_session_that_was_resumed_without_an_expiry_does_not_outlive_a_crash(shape):
    site = Site(shape, grace=2)
    service = site.listener(expiry=3600)
    site.leave(service), site.connect(service, properties={}), site.run_for(1)
    site.restart(), site.connect(service), site.run_for(30)
    assert service.sessions_present == [False, True, False] and not site.status("a")["durable"]


@everywhere
@pytest.mark.parametrize(("window", "received", "wait"), [(9, (1, 2, 3), 2), (1, (1,), 0.0021), (9, (), 0)])
def test_each_retained_message_comes_once_whenever_the_socket_breaks(shape, window, received, wait):
    site = Site(shape)
    device, service = site.device(), site.mqtt("service", expiry=60, receive_maximum=window)
    for payload in counted(4):
        site.publish(device, f"t/{int(payload)}", payload, qos=2, retain=True)
    service.acknowledges = False
    site.subscribe(service, "t/#", 2), site.run_for(2), receive_only(site, service, received, wait)
    for _ in range(2):
        site.connect(service), site.run_for(3), site.lose(service)
    assert sorted(service.payloads) == counted(4)


@everywhere
def test_subscribing_again_repeats_a_retained_message_that_is_still_unacknowledged(shape):
    site = Site(shape)
    site.publish(site.device(), "t/a", b"x", retain=True)
    service = site.mqtt("service", expiry=60)
    service.acknowledges = False
    for _ in range(2):
        site.subscribe(service, "t/a"), site.run_for(0.5)
    assert service.payloads == [b"x", b"x"]


@everywhere
def test_subscribing_again_at_a_higher_qos_ends_the_dropping(shape):
    site = Site(shape, queue_bytes=20_000)
    service = site.listener(qos=0, receive_maximum=1)
    (
        site.subscribe(service, "t/#", 1),
        site.publish(site.device(), "t/a", *[bytes(1000)] * 150),
        site.run_for(2),
    )
    assert service.payloads == [bytes(1000)] * 150


@everywhere
@pytest.mark.parametrize("ended", ["t/#", "t/a"])
def test_a_shared_copy_is_sent_again_if_one_of_its_subscriptions_remains(shape, ended):
    site = Site(shape)
    service = site.listener("t/#", expiry=60)
    service.acknowledges = False
    site.subscribe(service, "t/a"), site.publish(site.device(), "t/a", b"x")
    site.response(service, lambda: service.subscribe(ended, None)), receive_only(site, service, ())
    site.connect(service), site.run_for(2)
    assert [(each.payload, each.is_duplicate) for each in service.messages] == [(b"x", False), (b"x", True)]


@everywhere
def test_each_overlapping_subscription_gets_its_messages_in_order_and_once(shape):
    site = Site(shape)
    service, device = site.mqtt("service", expiry=60, receive_maximum=2), site.device()
    site.subscribe(service, "t/#", 2, identifier=1), site.leave(service)
    for payload in counted(10):
        site.publish(device, "t/a", payload, qos=2)
    service.acknowledges = False
    site.connect(service), site.subscribe(service, "t/a", 2, identifier=2)
    site.publish(device, "t/a", *counted(3, 10), qos=2), receive_only(site, service, ())
    site.connect(service), site.run_for(3)
    for identifier, expected in ((1, counted(13)), (2, counted(3, 10))):
        named = (
            each
            for each in service.messages
            if identifier in each.properties[Property.SUBSCRIPTION_IDENTIFIER]
        )
        assert [each.payload for each in named] == expected


def test_overlapping_filters_keep_the_order_across_topics():
    site = Site()
    service, device = site.listener("t/#"), site.device()
    site.subscribe(service, "t/0")
    for payload in counted(60):
        device.publish(MqttMessage(f"t/{int(payload) % 3}", payload, 1))
    site.run_for(1)
    assert payloads_of(service) == counted(60)


@everywhere
def test_a_connection_that_is_lost_before_its_connack_does_not_cancel_the_will_for_good(shape):
    site = Site(shape)
    watcher = site.listener()
    device = site.mqtt(
        "device", expiry=600, will=Will("t/will", b"gone", 1, False, {Property.WILL_DELAY: 10})
    )
    site.lose(device), device.connect("a"), device.socket.close(), site.run_for(12)
    assert watcher.payloads == [b"gone"]


def test_a_gap_is_told_while_other_messages_are_in_flight():
    site = Site()
    service = site.listener(expiry=60, maximum_packet_size=200)
    service.acknowledges = False
    site.publish(site.device(), "t/a", b"small"), site.publish(site.device(), "t/a", bytes(300))
    assert [each.topic for each in service.messages] == ["t/a", "$gaps"]


def go_back_to(site, earlier):
    """Restart the broker with what its disk held earlier, as when damage has cut the write-ahead log."""
    site.kill_broker("a")
    earlier.run(Job(Changes(facts={LOST_WRITES: b"1"}), []))
    site.disks["a"].storage = earlier
    site.start_broker("a"), site.run_for(1)


@pytest.mark.parametrize("restarts_again", [False, True])
def test_a_store_that_has_lost_writes_makes_no_subscriber_drop_a_message_as_a_repeat(restarts_again):
    site = Site("store")
    service = site.listener(qos=2, expiry=600)
    site.run_for(1)
    earlier = deepcopy(site.disks["a"].storage)
    service.acknowledges = False
    site.publisher.publish("t/a", counted(3)), site.run_for(1), receive_only(site, service, ())
    go_back_to(site, earlier)
    if restarts_again:
        site.restart()
    site.connect(service), site.publisher.publish("t/a", counted(3, 3)), site.run_for(5)
    site.lose(service), site.connect(service)
    assert payloads_of(service) == counted(6) and service.sessions_present == [False, False, True]
    assert "store damaged" in [gap["reason"] for gap in gaps_of(service)]


def test_a_store_that_has_lost_writes_drops_no_publishers_message_as_a_repeat():
    site = Site("store")
    device = site.device(expiry=600)
    site.response(device, lambda: device.publish(MqttMessage("t/a", b"first", 2)))
    earlier = deepcopy(site.disks["a"].storage)
    site.run_for(1), go_back_to(site, earlier)
    service = site.listener()
    device = site.mqtt("device1", expiry=600)  # Its packet identifiers start again.
    site.publish(device, "t/a", b"second", qos=2)
    assert payloads_of(service) == [b"second"]


@everywhere
def test_a_client_that_misses_the_news_of_its_lost_session_hears_it_at_its_next_connection(shape):
    site = Site(shape)
    service = site.listener(expiry=2)
    site.lose(service), site.run_for(4)
    site.lose(site.mqtt("service", expiry=2))  # This connection stands for one whose CONNACK never arrives.
    site.connect(service), site.subscribe(service, "t/#"), site.lose(service), site.connect(service)
    assert service.sessions_present == [False, False, True]


@everywhere
def test_a_packet_right_behind_the_connect_does_not_show_that_the_connack_has_arrived(shape):
    site = Site(shape)
    service = site.listener(expiry=2)
    site.lose(service), site.run_for(4)
    ping = bytes([FIRST_BYTE[PacketType.PINGREQ], 0])
    socket, _ = site.raw(encode_connect(service.version, service.connect_packet) + ping, wait=0.5)
    socket.reset(), site.run_for(0.3), site.connect(service)
    assert service.sessions_present == [False, False]


def test_a_session_moves_between_the_members_of_a_ring_whose_founder_once_lost_writes():
    site = Site("store")
    go_back_to(site, site.disks["a"].storage), site.run_for(5), site.stop_broker("a")
    site.links = [("b", "a"), ("c", "a")]
    for name in "abc":
        site.start_broker(name, routing="ring"), site.run_for(2)
    service = site.listener(qos=2, expiry=600)
    for name in "ba":
        site.lose(service), site.connect(service, name), site.run_for(3)
    assert service.sessions_present == [False, True, True]


@pytest.mark.parametrize("topic", ["t/a", "t/b", "t/c", "t/d"])  # These have different owners.
def test_a_publisher_that_is_replaced_at_another_member_does_not_repeat_an_unanswered_message(topic):
    site = Site("ring")
    service, device = site.listener(qos=2, expiry=600), site.mqtt("device", "a", expiry=600)
    device._on_acknowledgement = lambda *packet: None  # The PUBREC is lost.
    device.publish(MqttMessage(topic, b"once", 2))
    site.run_for(0.5)
    site.mqtt("device", "b", expiry=600), site.run_for(3)
    site.lose(service), site.connect(service, "b")  # Its former connection would know the repeat.
    again = site.mqtt("device", "c", expiry=600)
    site.publish(again, topic, b"once", qos=2)  # This has the first one's packet identifier.
    site.run_for(1)
    assert payloads_of(service) == [b"once"]
