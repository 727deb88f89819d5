"""A persistent MQTT session outlasts its connection and, with a store or in a ring, its broker."""

import pytest

from pubsub_udp.broker.frontends.mqtt.state import NEVER_EXPIRES
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.mqtt_client import MqttMessage
from pubsub_udp.wire.control import DELETE_DURABLE, EVICT
from pubsub_udp.wire.mqtt.connect import Will
from pubsub_udp.wire.mqtt.packets import PacketType
from pubsub_udp.wire.mqtt.properties import Property
from pubsub_udp.wire.mqtt.reasons import Reason
from tests.broker.frontends.mqtt.sites import (
    SHAPES,
    Site,
    counted,
    everywhere,
    gaps_of,
    in_both_versions,
    payloads_of,
)
from tests.broker.groups.pools import with_a_log
from tests.traffic import Wiretap


def will(delay=0, retain=False):
    return Will("t/will", b"gone", 1, retain, {Property.WILL_DELAY: delay} if delay else {})


def is_empty(site):
    statuses = [site.status(name) for name in site.names]
    tables = [each.get(table) for each in statuses for table in ("subscriptions", "groups")]
    durable = [row for each in statuses for row in each.get("durable", ())]
    return (
        not any(tables)
        and not durable
        and not any(each.core.log.retained.bytes for each in site.brokers.values())
    )


@everywhere
@in_both_versions
def test_messages_wait_for_a_persistent_session(shape, version):
    site = Site(shape)
    service = site.listener(expiry=3600, version=version)
    site.leave(service), site.run_for(200)
    site.publish(site.device(), "t/a", *counted(300))
    site.connect(service, site.last if shape == "ring" else "a"), site.run_for(2)
    assert service.sessions_present == [False, True] and service.payloads == counted(300)


@everywhere
@pytest.mark.parametrize("ending", ["expiry", "clean start", "disconnect", "not persistent"])
def test_a_session_that_ends_leaves_nothing(shape, ending):
    site = Site(shape, grace=2)
    service = site.listener(expiry=0 if ending == "not persistent" else 20 if ending == "expiry" else 3600)
    site.subscribe(service, "$share/g/t/a")
    site.leave(service, Reason.SUCCESS, {Property.SESSION_EXPIRY: 0} if ending == "disconnect" else {})
    site.publish(site.device(), "t/a", b"x")
    if ending == "clean start":
        site.connect(service, clean_start=True, properties={}), site.leave(service)
    site.run_for(25)
    assert is_empty(site)
    site.connect(service, clean_start=False), site.run_for(1)
    assert not any(service.sessions_present) and not service.messages


@everywhere
def test_a_disconnect_can_lengthen_the_expiry(shape):
    site = Site(shape)
    service = site.listener(expiry=2)
    site.leave(service, Reason.SUCCESS, {Property.SESSION_EXPIRY: NEVER_EXPIRES})
    site.run_for(200), site.publish(site.device(), "t/a", b"x"), site.connect(service), site.run_for(1)
    assert service.payloads == [b"x"]


@with_a_log
@pytest.mark.parametrize("has_crashed", [True, False])
def test_a_session_and_retained_messages_survive_a_restart(shape, has_crashed):
    site = Site(shape)
    service, device = site.listener(qos=2, expiry=3600), site.device()
    site.publish(device, "t/a", *counted(5), qos=2), site.publish(device, "state", b"on", retain=True)
    site.leave(service), site.publish(device, "t/a", *counted(5, 5), qos=2)
    for name in site.names:
        site.restart(name, has_crashed)
    site.publish(site.device(), "t/a", *counted(5, 10), qos=2)
    site.connect(service), site.subscribe(service, "state"), site.run_for(2)
    assert sorted(service.payloads, key=lambda each: each == b"on") == [*counted(15), b"on"]


def test_without_a_store_a_restart_shows_as_a_session_that_is_not_present():
    site = Site()
    service = site.listener(expiry=3600)
    site.restart(), site.connect(service)
    assert service.sessions_present == [False, False]


@with_a_log
def test_a_long_connection_keeps_its_session_through_a_crash(shape):
    site = Site(shape)
    service = site.listener(expiry=30)
    site.run_for(200), site.restart(), site.connect(service)
    assert service.sessions_present == [False, True]


@with_a_log
@pytest.mark.parametrize("after", [0.003, 0.006, 0.01, 0.014, 0.02, 0.03])
def test_qos_2_is_exactly_once_whenever_the_broker_crashes(shape, after):
    site = Site(shape)
    service, device = site.listener(qos=2, expiry=3600), site.mqtt("device", expiry=3600)
    service.next_broker = device.next_broker = lambda: "b" if shape == "ring" else "a"
    for payload in counted(60):
        device.publish(MqttMessage("t/a", payload, 2))
    site.run_for(after), site.restart()
    site.run_until(lambda: device.is_flushed and len(service.messages) >= 60), site.run_for(2)
    assert service.payloads == counted(60)


@everywhere
@pytest.mark.parametrize("after", [0.0025, 0.004, 0.005, 0.006, 0.008])
def test_qos_2_is_exactly_once_whenever_a_socket_breaks(shape, after):
    site = Site(shape)
    service, device = site.listener(qos=2, expiry=3600), site.mqtt("device", expiry=3600)
    for payload in counted(60):
        device.publish(MqttMessage("t/a", payload, 2))
    for client in (device, service):
        site.run_for(after), client.socket.reset(), site.run_for(0), site.connect(client)
    site.run_for(3)
    assert service.payloads == counted(60)


def test_with_a_store_the_edge_acknowledges_at_once_and_nothing_is_lost_when_both_restart():
    site = Site("store", links=[("b", "a")])
    service, device = site.listener(expiry=3600), site.device(expiry=3600)
    service.next_broker, device.next_broker = (lambda: "a"), (lambda: "b")
    site.link("a", "b").faults = site.link("b", "a").faults = Faults(delay=0.3, loss=0.1)
    start = site.now
    site.publish(device, "t/a", *counted(100))
    assert site.now - start < 0.6
    site.partition("a", "b"), site.publish(device, "t/a", *counted(100, 100))
    site.kill_broker("a"), site.kill_broker("b"), site.run_for(300)
    site.start_broker("a"), site.start_broker("b"), site.run_until(lambda: device.is_connected)
    site.publish(device, "t/a", *counted(100, 200)), site.partition("a", "b", cut=False)
    site.run_until(lambda: len(set(service.payloads)) >= 300, 200)
    assert list(dict.fromkeys(service.payloads)) == counted(300)


def test_without_a_store_the_edge_acknowledges_once_the_hub_has_the_message():
    site = Site("alone", links=[("b", "a")])
    site.listener()
    device = site.device()
    site.partition("a", "b"), device.publish(MqttMessage("t/a", b"x", 1)), site.run_for(1)
    assert not device.is_flushed
    site.partition("a", "b", cut=False), site.run_until(lambda: device.is_flushed)


def test_a_failing_disk_delays_the_acknowledgement_and_lets_a_backlog_be_read():
    site = Site("store")
    service, device = site.listener(expiry=3600), site.device()
    site.leave(service), site.publish(device, "t/a", b"0")
    site.disks["a"].problem = "disk I/O error"
    device.publish(MqttMessage("t/a", b"1", 1)), site.run_for(2), site.connect(service), site.run_for(2)
    assert not device.is_flushed and service.payloads == [b"0"]
    site.disks["a"].problem = None
    site.run_for(5)
    assert device.is_flushed and service.payloads == [b"0", b"1"]


@with_a_log
def test_a_session_whose_durable_subscription_was_deleted_is_told(shape):
    site = Site(shape)
    service, admin = site.listener(expiry=3600), site.client("admin", "a")
    site.leave(service)
    (row,) = site.status("a")["durable"]
    assert admin.outcome(admin.node.command(DELETE_DURABLE, row["name"].encode(), site.now)).code == 0
    site.connect(service), site.run_for(1), site.publish(site.device(), "t/a", b"x")
    assert {each["reason"] for each in gaps_of(service)} == {"subscription expired"} and payloads_of(
        service
    ) == [b"x"]


@pytest.mark.parametrize(("shape", "moves"), [*((each, False) for each in SHAPES), ("ring", True)])
def test_a_second_connection_takes_the_session_over(shape, moves):
    site = Site(shape)
    watcher, first = site.listener("t/will", name="watcher"), site.listener("t/a", expiry=60, will=will())
    second = site.mqtt("service", site.last if moves else "a", expiry=60)
    site.publish(site.device(), "t/a", b"x")
    assert first.responses[-1][:2] == (PacketType.DISCONNECT, Reason.SESSION_TAKEN_OVER)
    assert (first.payloads, second.payloads, watcher.payloads) == ([], [b"x"], [] if moves else [b"gone"])


@everywhere
@pytest.mark.parametrize("ending", ["goodbye", "with will", "lost", "silent", "malformed", "evicted"])
def test_a_will_is_published_unless_the_client_says_goodbye(shape, ending):
    site = Site(shape)
    watcher, device = site.listener(), site.device(will=will(), keep_alive=2)
    {
        "goodbye": device.disconnect,
        "with will": lambda: device.disconnect(4),
        "lost": device.socket.reset,
        "silent": lambda: device.socket.reset(tells_broker=False),
        "malformed": lambda: device.send(b"\0\0"),
        "evicted": lambda: site.publisher.node.command(EVICT, b"device1", site.now),
    }[ending]()
    site.run_for(2.8 if ending == "silent" else 0)
    assert not watcher.messages
    site.run_for(2)
    assert watcher.payloads == [b"gone"] * (ending != "goodbye")


@everywhere
@pytest.mark.parametrize(("expiry", "returns", "due"), [(60, False, 10), (60, True, None), (4, False, 4)])
def test_a_will_waits_for_its_delay_or_the_end_of_the_session(shape, expiry, returns, due):
    site = Site(shape)
    watcher, device = site.listener(), site.device(will=will(10), expiry=expiry)
    site.lose(device), site.run_for((due or 5) - 1)
    assert not watcher.messages
    if returns:
        site.connect(device, "a" if shape == "ring" else site.last)
    site.run_for(1.5 if due else 30)
    assert watcher.payloads == [b"gone"] * (not returns)


@with_a_log
def test_a_broker_that_stops_publishes_the_wills(shape):
    site = Site(shape)
    device = site.mqtt("device", will=will(10, retain=True), expiry=60)
    site.restart(has_crashed=False)
    assert device.responses[-1][:2] == (PacketType.DISCONNECT, Reason.SERVER_SHUTTING_DOWN)
    watcher = site.listener()
    site.run_for(1)
    assert watcher.payloads == [b"gone"]


def test_a_client_at_a_ring_member_goes_on_when_each_other_member_fails():
    site = Site("ring")
    service, device = site.listener(qos=2, expiry=60), site.mqtt("device")
    for round_, name in enumerate("bc"):
        for payload in counted(30, 30 * round_):
            device.publish(MqttMessage(f"t/{int(payload) % 6}", payload, 1))
        site.run_for(0.004), site.restart(name), site.run_until(lambda: device.is_flushed)
    site.run_for(3)
    assert sorted(service.payloads, key=int) == counted(60) and service.sessions_present == [False]


def test_a_client_can_move_between_a_rings_members_and_back_at_once():
    site = Site("ring")
    site.listener(expiry=60)
    for name in "bcab":
        service = site.mqtt("service", name, expiry=60)
        site.publish(site.device(), "t/a", name.encode())
        assert service.sessions_present == [True] and service.payloads == [name.encode()]


@pytest.mark.parametrize("was_removed", [False, True])
def test_a_connection_at_a_member_that_was_cut_off_does_not_bring_its_old_state_back(was_removed):
    """That state has the identifiers of QoS 2 messages, so new ones would be taken for repeats."""
    site = Site("ring")
    service, device = site.listener(qos=2), site.mqtt("device", "c", expiry=600)
    site.publish(device, "t/a", b"first", qos=2)
    for other in "ab":
        site.partition("c", other)
    for payload in counted(20):
        device.publish(MqttMessage("t/a", payload, 2))
    site.run_for(0.3)
    device.socket.reset(tells_broker=False)
    site.run_for(5)
    site.connect(device, "a", clean_start=was_removed, properties={Property.SESSION_EXPIRY: 600})
    site.publish(device, "t/a", qos=2)
    site.leave(device, Reason.SUCCESS, {Property.SESSION_EXPIRY: 0 if was_removed else 600})
    for other in "ab":
        site.partition("c", other, cut=False)
    site.run_for(40)
    site.connect(device, "b", clean_start=False)
    site.publish(device, "t/a", *counted(60, 20), qos=2)
    assert payloads_of(service) == [b"first", *counted(80)]
    assert device.sessions_present[-1] != was_removed


def test_an_idle_session_in_a_metered_ring_costs_no_more_than_the_members_own_links():
    def idle_datagrams():
        site.run_for(5)
        tap = Wiretap(site)
        site.run_for(125)
        return sum(each.source[0] != each.destination[0] for each in tap)

    site = Site("ring", link="metered")
    site.publisher.close()
    without = idle_datagrams()
    service = site.listener(expiry=3600)
    assert idle_datagrams() <= 2 * without
    site.publish(site.device(), "t/a", b"awake")
    assert payloads_of(service) == [b"awake"]


@everywhere
def test_the_status_counts_the_sessions_that_wait_for_their_client(shape):
    site = Site(shape)
    away = [site.listener(name=f"away{number}", expiry=60) for number in range(2)]
    site.listener(name="here", expiry=60), site.listener(name="passing")
    site.publish(site.device(), "t/a", b"retained", retain=True)
    for client in away:
        site.leave(client)
    assert site.status("a")["mqtt"]["offline_sessions"] == (None if shape == "ring" else 2)


@pytest.mark.parametrize("has_qos_2_waiting", [False, True])
def test_a_session_that_expires_in_an_outage_of_the_ring_ends_with_its_will(has_qos_2_waiting):
    site = Site("ring", grace=600)
    device = site.mqtt("device", "a", expiry=10, will=will())
    watcher = site.client("watcher", "a").subscribe("t/will")
    site.run_for(1)
    for pair in ("ab", "ac", "bc"):
        site.partition(*pair)
    site.run_for(100)
    if has_qos_2_waiting:
        device.publish(MqttMessage("t/a", b"late", 2))
    for pair in ("ab", "ac", "bc"):
        site.partition(*pair, cut=False)
    site.run_for(15)
    assert device.socket is None
    assert device.responses[-1].code == Reason.UNSPECIFIED_ERROR
    assert [each.payload for each in watcher.messages] == [b"gone"]


@pytest.mark.parametrize("early_ms", range(1, 8))
def test_a_clean_start_just_as_the_old_session_expires_is_a_whole_connection(early_ms):
    site = Site("ring")
    watcher = site.client("watcher", "a").subscribe("t/will")
    site.mqtt("device", "a", expiry=2).disconnect()
    site.run_for(2 - early_ms / 1000)
    device = site.mqtt("device", "b", will=will())
    site.run_for(1)
    site.lose(device)
    site.run_for(3)
    assert [each.payload for each in watcher.messages] == [b"gone"]
