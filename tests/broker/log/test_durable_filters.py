"""With a store, a filtered subscription costs a topic nothing until one of its messages matches."""

import pytest

from tests.broker.storing import Storing

TOPICS = 30


def written_places(world):
    """Return a list that gains each committed offset that is written or deleted."""
    written, run = [], world.disk.storage.run
    world.disk.storage.run = lambda job: (written.extend(job.changes.places), run(job))[1]
    return written


def subscribe(world, count, is_durable):
    client = world.client("s", "b")
    names = [{"durable": f"d{each}"} if is_durable else {} for each in range(count)]
    readers = [
        client.subscribe("dev/#", where=f"id = {at}", wait=False, **each) for at, each in enumerate(names)
    ]
    world.run_until(lambda: all(each.is_answered for each in readers))
    return client, readers


def publish_round(world, publisher, shift):
    for topic in range(TOPICS):
        publisher.publish(f"dev/{topic}", [b"%d" % shift], attributes={"id": (topic + shift) % TOPICS})
    world.run_until(lambda: publisher.is_flushed)


@pytest.mark.parametrize("is_durable", [False, True])
def test_the_writing_follows_the_matches_and_not_the_subscriptions(is_durable):
    world = Storing()
    _, readers = subscribe(world, 200, is_durable)
    written, publisher = written_places(world), world.client("p", "b")
    for shift in range(4):
        publish_round(world, publisher, shift)
        world.run_for(2)
    assert [each.payloads for each in readers[:TOPICS]] == [[b"0", b"1", b"2", b"3"]] * TOPICS
    assert len(written) <= 3 * 4 * TOPICS  # An offset is made, may move once, and goes.
    assert not any(log.committed for log in world.journal.logs.by_topic.values()) and not world.stored_bytes


@pytest.mark.parametrize("is_durable", [False, True])
def test_what_matched_outlives_a_crash(is_durable):
    world = Storing()
    _, readers = subscribe(world, TOPICS, is_durable)
    publisher = world.client("p", "b")
    publish_round(world, publisher, 0)
    world.run_for(2)
    world.partition("b", "s")
    publish_round(world, publisher, 1)
    world.crash()
    publish_round(world, publisher, 2)
    world.partition("b", "s", cut=False)
    world.run_for(10)
    assert [(sorted(each.payloads), each.gaps) for each in readers] == [([b"0", b"1", b"2"], [])] * TOPICS


def test_many_subscriptions_to_one_topic_are_not_all_written_for_each_message():
    world = Storing()
    client, publisher = world.client("s", "b"), world.client("p", "b")
    readers = [client.subscribe("t", where=f"id = {each}", wait=False) for each in range(400)]
    world.run_until(lambda: all(each.is_answered for each in readers))
    written = written_places(world)
    for number in range(20):
        world.send(publisher, "t", [b"x"], attributes={"id": number})
        world.run_for(0.5)
    assert len(written) <= 100 * 10 + 400
    world.run_for(5)
    assert not world.stored_bytes
