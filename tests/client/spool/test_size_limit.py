from contextlib import suppress

import pytest

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.errors import SpoolFull
from pubsub_udp.sim.workers import Worker
from pubsub_udp.spool.summary import summarize
from tests.broker.storing import numbered, told
from tests.client.spool.sensing import Field, numbers, publish

DROPPED = "dropped from spool"


def overfill(sensor, count=100, topic="t", start=0, **options):
    publish(sensor, topic, numbered(start, start + count, 100), **options)


def assert_newest_arrive(messages, gaps, total):
    """Check that the newest messages have come, after one gap for all the others."""
    dropped = total - len(messages)
    assert numbers(messages) == list(range(dropped, total)) and 0 < dropped < total
    assert [(gap.reason, gap.count, gap.publisher) for gap in gaps] == [(DROPPED, dropped, "probe")]


@pytest.mark.parametrize("openings", [1, 25])
def test_every_kind_of_subscriber_gets_the_exact_count_of_what_was_dropped(tmp_path, openings):
    field = Field(history=1000)
    field.make_durable("t")
    live = field.client("live", "b").subscribe("t")
    workers = [Worker(field, field.client(name, "b"), "t", GroupOptions("g", "manual")) for name in "vw"]
    sensor = field.offline_sensor(tmp_path, size=5000)
    for start in range(0, 100, 100 // openings):
        overfill(sensor, 100 // openings, start=start)
        sensor.kill()
        sensor.start()
    (waiting,) = summarize(sensor.folder).topics
    assert waiting.messages + waiting.dropped == 100 and 20 < waiting.messages <= 5000 // 164
    field.drain(sensor)
    done = sorted((each for worker in workers for each in worker.done), key=lambda each: int(each.payload))
    assert_newest_arrive(done, [gap for worker in workers for gap in worker.gaps], 100)
    assert_newest_arrive(live.messages, live.gaps, 100)
    assert live.messages[0].missed == waiting.dropped
    field.crash()
    late = field.client("late", "b").subscribe("t", history=1000)
    for reader in (field.resume("t"), late):
        assert_newest_arrive(reader.messages, reader.gaps, 100)


def test_what_was_sent_before_an_outage_is_not_counted_as_dropped_nor_a_gap_twice(tmp_path):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    worker = Worker(field, field.client("w", "b"), "t", GroupOptions("g", "manual"))
    sensor = field.sensor(tmp_path, size=5000)
    field.lose_confirmations(sensor, "t", numbered(0, 5, 100))
    field.partition("probe", "b")
    overfill(sensor, 95, start=5)
    field.drain(sensor)
    assert numbers(reader.messages)[:5] == list(range(5))
    assert_newest_arrive(reader.messages[5:], [gap._replace(count=gap.count + 5) for gap in reader.gaps], 100)
    assert worker.gaps == reader.gaps


def test_the_oldest_go_first_whatever_their_topic_and_each_topic_keeps_its_newest(tmp_path):
    field = Field()
    early, late = (field.client(name, "b").subscribe(name) for name in ("early", "late"))
    sensor = field.offline_sensor(tmp_path, size=5000)
    overfill(sensor, 10, "early")
    overfill(sensor, 100, "late")
    field.drain(sensor)
    assert (numbers(early.messages), told(early)) == ([9], [(DROPPED, 9)])
    assert_newest_arrive(late.messages, late.gaps, 100)


def test_dropped_messages_for_one_recipient_are_no_gap_for_others(tmp_path):
    field = Field()
    chosen, other = (field.client(name, "b").subscribe("t") for name in ("chosen", "other"))
    sensor = field.offline_sensor(tmp_path, size=5000)
    for number, payload in enumerate(numbered(0, 100, 100)):
        sensor.publish("t", payload, to="chosen" if number % 2 else None)
    field.drain(sensor)
    assert chosen.missed and (len(chosen.messages) + chosen.missed, len(other.messages) + other.missed) == (
        100,
        50,
    )


def test_a_filtered_subscriber_gets_a_gap_without_a_count_even_if_nothing_matches(tmp_path):
    field = Field()
    field.make_durable("t", where="level > 5")
    live = field.client("live", "b").subscribe("t", where="level > 0")
    sensor = field.offline_sensor(tmp_path, size=5000)
    overfill(sensor, attributes={"level": 1})
    field.drain(sensor)
    assert live.messages and told(live) == told(field.resume("t", where="level > 5")) == [(DROPPED, None)]


def test_the_count_survives_the_expiry_of_the_message_that_bears_it(tmp_path):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.offline_sensor(tmp_path, size=5000)
    overfill(sensor, ttl=1)
    field.run_for(2)
    field.drain(sensor)
    assert {gap.reason for gap in reader.gaps} == {DROPPED, "ttl expired"} and reader.missed == 100


@pytest.mark.parametrize("routing", ["advertise", "flood", "rendezvous", "ring"])
def test_the_count_and_an_uncertain_time_cross_other_brokers(tmp_path, routing):
    field = Field([("b", "c"), ("c", "d"), ("d", "b")], routing=routing)
    field.settle()
    reader = field.client("reader", "d").subscribe("t")
    filtered = field.client("filtered", "d").subscribe("t", where="last = 1")
    unmatched = field.client("unmatched", "c").subscribe("t", where="never = 1")
    sensor = field.offline_sensor(tmp_path, size=5000)
    sensor.reboot(clock_error=-1.8e9)
    sensor.start()
    overfill(sensor, 99)
    overfill(sensor, 1, start=99, attributes={"last": 1})
    sensor.reboot()
    sensor.start()
    field.drain(sensor)
    assert_newest_arrive(reader.messages, reader.gaps, 100)
    assert numbers(filtered.messages) == [99] and told(filtered) == told(unmatched) == [(DROPPED, None)]
    assert all(each.time_uncertain for each in reader.messages + filtered.messages)


@pytest.mark.parametrize("overflow", ["wait", "refuse"])
def test_the_other_choices_drop_nothing(tmp_path, overflow):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.offline_sensor(tmp_path, size=5000, overflow=overflow)
    overfill(sensor, 29)
    if overflow == "wait":
        assert not sensor.publish("t", bytes(100)) and not sensor.publish("t", bytes(100))
        assert sum("is full, and publishing waits" in line for line in field.log.lines) == 1
    else:
        with pytest.raises(SpoolFull, match=r"is full, with 29 messages.*--spool-size"):
            sensor.publish("t", bytes(100))
    with pytest.raises(SpoolFull, match="larger than the spool"):
        sensor.publish("t", bytes(5000))
    field.drain(sensor)
    overfill(sensor, 29, start=29)
    field.drain(sensor)
    assert numbers(reader.messages) == list(range(58)) and not reader.gaps


def test_a_refused_topic_that_has_filled_the_spool_gives_way_to_others(tmp_path):
    field = Field(strict_topics=True)
    admin = field.client("admin", "b")
    admin.outcome(admin.node.create_topic("known", field.now))
    sensor = field.sensor(tmp_path, size=5000, overflow="wait")
    overfill(sensor, 29, "unknown")
    field.run_for(1)
    with pytest.raises(SpoolFull, match="'unknown' does not exist"):
        sensor.publish("unknown", bytes(100))
    overfill(sensor, 5, "known")
    assert any("drops its oldest" in line for line in field.log.lines)


@pytest.mark.parametrize("overflow", ["wait", "refuse"])
def test_a_topic_that_has_met_a_limit_of_the_broker_loses_nothing_and_gets_its_turn(tmp_path, overflow):
    field = Field(max_client_topics=1)
    reader = field.client("reader", "b").subscribe("#")
    sensor = field.sensor(tmp_path, size=5000, overflow=overflow)
    overfill(sensor, 1, "first")
    field.run_for(1)
    overfill(sensor, 20, "second", start=1)
    field.run_for(1)
    assert sensor.publisher.spooled == 20
    with suppress(SpoolFull):
        assert not sensor.publish("first", bytes(2000))
    field.drain(sensor)
    assert numbers(reader.messages) == list(range(21)) and not reader.gaps


def test_a_drop_reads_only_the_topics_that_it_drops_from(tmp_path, monkeypatch):
    field = Field()
    reader = field.client("reader", "b").subscribe("#")
    sensor = field.offline_sensor(tmp_path, size=200_000)
    read, reads, most = sensor.storage.read, [], 0
    monkeypatch.setattr(sensor.storage, "read", lambda *given: reads.append(given) or read(*given))
    for number, payload in enumerate(numbered(0, 1500, 100)):
        reads.clear()
        field.now += 0.001
        assert sensor.publish(f"t{number % 300}", payload)
        most = max(most, len(reads))
    assert 0 < most < 50
    field.drain(sensor)
    assert sorted(numbers(reader.messages)) == list(range(reader.missed, 1500)) and reader.missed
