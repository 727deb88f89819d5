import tracemalloc
from dataclasses import replace

import pytest

from pubsub_udp.broker.inspection import last_held
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.sim.faults import Faults
from pubsub_udp.spool.summary import set_aside_messages, summarize
from tests.broker.storing import numbered, told
from tests.client.spool.sensing import DAY, HOUR, Field, numbers, publish
from tests.keys import MASTER, key


def test_messages_of_many_openings_arrive_once_and_in_order_over_a_lossy_link(tmp_path):
    field = Field(faults=Faults(loss=0.2, delay=0.02, reorder=0.1, duplicate=0.1))
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.sensor(tmp_path)
    for start in range(0, 400, 40):
        publish(sensor, "t", numbered(start, start + 40, 100))
        field.run_for(start / 1500)
        sensor.kill()
        sensor.start()
    field.drain(sensor)
    field.run_for(5)
    assert numbers(reader.messages) == list(range(400)) and not reader.gaps
    assert len({message.stream for message in reader.messages}) == 10
    assert summarize(sensor.folder).waiting == 0


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_lost_confirmation_repeats_nothing_after_a_week_and_a_restart_of_the_broker(tmp_path, ending):
    field = Field()
    field.make_durable("t")
    sensor = field.sensor(tmp_path)
    field.lose_confirmations(sensor, "t", numbered(0, 5))
    field.partition("probe", "b", cut=ending == "kill")
    field.link("b", "probe").cut = True
    sensor.client.node.close(field.now) if ending == "stop" else publish(sensor, "t", numbered(5, 8))
    field.run_for(3)
    sensor.reboot()
    assert numbers(field.resume("t").messages) == list(range(5))
    field.crash()
    field.skip(7 * DAY)
    sensor.start()
    publish(sensor, "t", numbered(5 if ending == "stop" else 8, 10))
    field.drain(sensor)
    assert numbers(field.resume("t").messages) == list(range(5, 10))


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_a_lost_confirmation_repeats_nothing_after_all_brokers_have_restarted(tmp_path, routing):
    field = Field([("b", "c"), ("c", "d"), ("d", "b")], routing=routing)
    field.settle()
    sensor = field.sensor(tmp_path)
    first = field.client("first", "d")
    reader = first.subscribe("t", durable="d")
    publish(sensor, "t", [b"0"])
    field.drain(sensor)
    for name in "bcd":
        field.link(name, "probe").cut = True
    publish(sensor, "t", numbered(1, 4))
    field.run_for(1)
    sensor.reboot()
    first.close()
    for name in "bcd":
        field.kill_broker(name)
        field.link(name, "probe").cut = False
    field.skip(7 * DAY)
    for name in "bcd":
        field.start_broker(name)
    field.settle()
    sensor.start()
    assert sensor.publisher.spooled == 3
    publish(sensor, "t", [b"4"])
    field.drain(sensor)
    later = field.client("later", "d").subscribe("t", durable="d")
    field.run_for(2)
    assert (numbers(reader.messages), numbers(later.messages)) == ([0, 1, 2, 3], [4])


def test_a_batch_that_overlaps_what_the_broker_has_is_trimmed(tmp_path):
    field = Field(stores=False)
    sensor = field.sensor(tmp_path)
    field.lose_confirmations(sensor, "t", numbered(0, 3))
    publish(sensor, "t", numbered(3, 6))
    sensor.kill()
    sensor.start()
    field.drain(sensor)
    assert field.brokers["b"].core.publishing.published == 6


def test_without_a_store_a_repeat_has_the_same_id(tmp_path):
    field = Field(stores=False)
    first = field.client("first", "b").subscribe("t")
    sensor = field.sensor(tmp_path)
    field.lose_confirmations(sensor, "t", [b"0"])
    sensor.kill()
    field.crash()
    second = field.client("second", "b").subscribe("t")
    sensor.start()
    field.drain(sensor)
    assert [each.id for each in first.messages] == [each.id for each in second.messages] != []


def test_a_running_sensor_resends_beyond_the_horizon_of_other_publishers(tmp_path):
    field = Field()
    field.make_durable("t")
    sensor = field.sensor(tmp_path)
    field.run_for(1)
    field.partition("probe", "b")
    publish(sensor, "t", numbered(0, 3))
    field.run_for(5)
    field.skip(3 * HOUR)
    field.drain(sensor)
    field.flush(sensor)
    assert numbers(field.resume("t").messages) == [0, 1, 2]


def test_new_messages_are_not_taken_for_repeats_after_a_power_cut_has_rolled_the_spool_back(tmp_path):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.sensor(tmp_path)
    publish(sensor, "t", numbered(0, 3))
    on_disk = sensor.files()
    publish(sensor, "t", numbered(3, 6))
    field.drain(sensor)
    sensor.reboot()
    sensor.restore(on_disk)
    sensor.start()
    publish(sensor, "t", numbered(6, 9))
    field.drain(sensor)
    assert numbers(reader.messages) == list(range(9)) and not reader.gaps


def test_a_store_forgets_a_superseded_stream_after_the_age_of_retention(tmp_path):
    field = Field(retention_age=DAY)
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.sensor(tmp_path)
    for pause in (0, 0.9 * DAY, 0.2 * DAY, 0):
        publish(sensor, "t", [b"0"])
        field.drain(sensor)
        sensor.stop()
        field.skip(pause)
        field.run_for(5)
        sensor.start()
    assert [last_held(field.brokers["b"].core, "t", each.stream) for each in reader.messages] == [0, 1, 1, 1]


@pytest.mark.parametrize(("names", "publisher"), [(("*",), "old"), (("new",), "new")])
def test_messages_keep_their_name_where_the_key_allows_it(tmp_path, names, publisher):
    own = key("sensor", publish=("t",), names=names)
    field = Field(keys=Keyring([MASTER, own]))
    reader = field.client("reader", "b", secret=MASTER.secret).subscribe("t")
    sensor = field.offline_sensor(tmp_path, name="old", secret=own.secret)
    publish(sensor, "t", [b"0"])
    sensor.kill()
    sensor.start(name="new")
    publish(sensor, "t", [b"1"])
    field.drain(sensor)
    assert [(each.publisher, each.payload) for each in reader.messages] == [(publisher, b"0"), ("new", b"1")]


def test_a_refused_topic_fails_each_flush_blocks_no_other_and_goes_once_it_is_allowed(tmp_path):
    field = Field(strict_topics=True)
    admin = field.client("admin", "b")
    admin.outcome(admin.node.create_topic("known", field.now))
    reader = admin.subscribe("#")
    sensor = field.sensor(tmp_path)
    publish(sensor, "unknown", numbered(0, 3))
    publish(sensor, "known", [b"9"])
    for _ in range(2):
        with pytest.raises(Unconfirmed, match=r"keeps 3 unconfirmed messages.*'unknown' does not exist"):
            field.flush(sensor)
    assert sum("does not exist" in line for line in field.log.lines) == 1
    admin.outcome(admin.node.create_topic("unknown", field.now))
    field.drain(sensor)
    assert numbers(reader.messages) == [9, 0, 1, 2]


def test_a_message_for_an_absent_recipient_is_set_aside_and_its_topic_goes_on(tmp_path):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.offline_sensor(tmp_path)
    for payload, to in [(b"0", None), (b"1", "nobody"), (b"2", "reader"), (b"3", None)]:
        sensor.publish("t", payload, to=to)
    field.drain(sensor)
    with pytest.raises(Unconfirmed, match="no client named 'nobody'") as raised:
        field.flush(sensor)
    assert [each.payload for each in raised.value.messages] == [b"1"]
    assert [(each.to, each.payload) for each in set_aside_messages(sensor.folder)] == [("nobody", b"1")]
    assert numbers(reader.messages) == [0, 2, 3] and not reader.gaps


def test_time_in_the_spool_counts_against_ttl_and_expired_payloads_are_not_sent(tmp_path):
    field = Field()
    field.make_durable("t")
    sensor = field.offline_sensor(tmp_path)
    publish(sensor, "t", numbered(0, 5, 10_000), ttl=HOUR)
    publish(sensor, "t", [b"5"], ttl=DAY)
    sensor.reboot()
    field.skip(2 * HOUR)
    sensor.start()
    field.drain(sensor)
    assert field.stored_bytes < 1000
    reader = field.resume("t")
    assert numbers(reader.messages) == [5] and told(reader) == [("ttl expired", 5)]


@pytest.mark.parametrize("topics", [1, 50])
def test_an_alarm_does_not_wait_for_a_backlog_on_a_slow_link(tmp_path, topics):
    field = Field(stores=False)
    for way in (("probe", "b"), ("b", "probe")):
        field.link(*way).faults = Faults(delay=0.15, bandwidth=128_000)
    reader = field.client("reader", "b").subscribe("alarm")
    sensor = field.offline_sensor(tmp_path)
    for number in range(1000):
        sensor.publish(f"readings/{number % topics}", bytes(1000))
    field.partition("probe", "b", cut=False)
    field.run_until(lambda: sensor.publisher.spooled < 990)
    sensor.publish("alarm", b"fire")
    field.run_until(lambda: reader.messages, within=1)
    assert sensor.publisher.spooled > 800


def test_memory_stays_bounded_while_a_backlog_drains(tmp_path):
    field = Field(stores=False, replay_bytes=0, faults=Faults(delay=0.005, bandwidth=1e6))
    sensor = field.offline_sensor(tmp_path)
    publish(sensor, "t", [bytes(100_000)] * 120)
    sensor.kill()
    tracemalloc.start()
    try:
        sensor.start()
        field.partition("probe", "b", cut=False)
        field.run_until(lambda: sensor.publisher.spooled < 118)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stores", [False, True])
def test_addressed_messages_that_a_far_broker_refused_unheard_are_not_trimmed_as_repeats(tmp_path, stores):
    field = Field([("b", "hub")], stores=stores)
    field.settle()
    recipient = field.client("reader", "hub")
    recipient.subscribe("other")
    sensor = field.sensor(tmp_path)
    publish(sensor, "t", [b"9"])
    field.drain(sensor)
    field.link("b", "probe").cut = True
    publish(sensor, "t", numbered(0, 3), to="reader")
    field.run_for(0.5)
    field.partition("probe", "b")
    field.run_for(10)
    reader = recipient.subscribe("t")
    publish(sensor, "t", numbered(3, 6), to="reader")
    field.drain(sensor)
    assert numbers(set_aside_messages(sensor.folder)) + numbers(reader.messages) == list(range(6))


def test_many_messages_for_an_absent_recipient_take_few_round_trips(tmp_path):
    field = Field(stores=False, faults=Faults(delay=0.3))
    sensor = field.offline_sensor(tmp_path)
    publish(sensor, "t", numbered(0, 900, 1000), to="nobody")
    field.partition("probe", "b", cut=False)
    field.run_until(lambda: not sensor.publisher.spooled, within=60)
    with pytest.raises(Unconfirmed) as raised:
        field.flush(sensor)
    assert numbers(raised.value.messages) == numbers(set_aside_messages(sensor.folder)) == list(range(900))


def allow_only(field, own, *names):
    field.brokers["b"].set_keys(Keyring([MASTER, replace(own, names=names)]), field.now)


def test_what_may_have_arrived_under_a_name_that_is_now_forbidden_is_set_aside(tmp_path):
    own = key("sensor", publish=("t",), names=("old",))
    field = Field(keys=Keyring([MASTER, own]))
    reader = field.client("reader", "b", secret=MASTER.secret).subscribe("t")
    sensor = field.sensor(tmp_path, name="old", secret=own.secret)
    field.lose_confirmations(sensor, "t", numbered(0, 3))
    publish(sensor, "t", numbered(3, 5))
    sensor.kill()
    allow_only(field, own, "new")
    sensor.start(name="new")
    field.drain(sensor)
    assert numbers(reader.messages) == list(range(5)) and told(reader) == [("dropped from spool", None)]
    assert numbers(set_aside_messages(sensor.folder)) == [0, 1, 2]
    with pytest.raises(Unconfirmed, match="as 'old', which the broker now refuses"):
        field.flush(sensor)


def test_a_renamed_stream_keeps_its_new_id_when_the_old_name_is_allowed_again(tmp_path):
    own = key("sensor", publish=("t",), names=("new",))
    field = Field(keys=Keyring([MASTER, own]), faults=Faults(delay=0.05))
    reader = field.client("reader", "b", secret=MASTER.secret).subscribe("t")
    sensor = field.offline_sensor(tmp_path, name="old", secret=own.secret)
    publish(sensor, "t", numbered(0, 3))
    sensor.kill()
    sensor.start(name="new")
    field.partition("probe", "b", cut=False)
    field.run_until(lambda: field.brokers["b"].core.publishing.cursors)
    sensor.kill()
    assert summarize(sensor.folder).waiting == 3
    allow_only(field, own, "old", "new")
    sensor.start(name="new")
    field.drain(sensor)
    assert numbers(reader.messages) == [0, 1, 2] and not reader.gaps


def test_a_short_contact_on_a_slow_link_makes_about_the_same_progress_with_many_topics(tmp_path):
    def delivered(topics):
        field = Field(stores=False)
        for way in (("probe", "b"), ("b", "probe")):
            field.link(*way).faults = Faults(delay=0.1, bandwidth=100_000)
        sensor = field.offline_sensor(tmp_path / str(topics))
        for number in range(8000):
            sensor.publish(f"s/{number % topics}", bytes(100))
        field.partition("probe", "b", cut=False)
        field.run_for(10)
        return field.brokers["b"].core.publishing.published

    counts = [delivered(topics) for topics in (1, 20, 200)]
    assert min(counts) > 0.7 * counts[0] > 0, counts


@pytest.mark.parametrize("is_revoked", [False, True])
def test_a_sensor_whose_key_is_refused_goes_on_recording_and_sends_once_it_is_accepted(tmp_path, is_revoked):
    own = key("sensor", publish=("t",), names=("probe",))
    field = Field(keys=Keyring([MASTER, own] if is_revoked else [MASTER]))
    reader = field.client("reader", "b", secret=MASTER.secret).subscribe("t")
    sensor = field.sensor(tmp_path, secret=own.secret)
    field.run_for(1)
    field.brokers["b"].set_keys(Keyring([MASTER]), field.now)
    field.run_for(30)
    publish(sensor, "t", numbered(0, 3))
    field.run_for(30)
    assert sensor.client.node.key_refusal and not sensor.client.node.failure
    assert sum("messages wait in the spool" in line for line in field.log.lines) == 1
    allow_only(field, own, "probe")
    field.drain(sensor)
    assert numbers(reader.messages) == [0, 1, 2] and not sensor.client.node.key_refusal
