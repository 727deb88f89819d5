"""Work is counted in calls of the message log's functions, which does not depend on the machine."""

import cProfile

import pytest

from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.wire.control import Code, Subscribe
from tests.broker.storing import Storing


def calls(action):
    with cProfile.Profile() as profile:
        action()
    ours = (each for each in profile.getstats() if not isinstance(each.code, str))
    return sum(
        each.callcount for each in ours if any(map(each.code.co_filename.count, ("broker/log/", "selector")))
    )


@pytest.mark.parametrize(
    ("pattern", "topic", "is_durable"),
    [("t/{}", "t/{}", False), ("t/{}/+", "t/{}/x", True), ("t", "t", True)],
    ids=["a topic each", "a wildcard each", "one topic for all"],
)
def test_work_grows_in_step_with_the_subscriptions(pattern, topic, is_durable):
    def run(count):
        world = Storing()
        client, publisher = world.client("s", "b"), world.client("p", "b")
        readers = [
            client.subscribe(pattern.format(each), durable=f"d{each}" if is_durable else None, wait=False)
            for each in range(count)
        ]
        world.run_until(lambda: readers[-1].is_answered)
        for name in dict.fromkeys(map(topic.format, range(count))):
            publisher.publish(name, [b"x"])
        world.run_for(1)
        world.crash()
        world.run_for(3)
        assert all(reader.payloads == [b"x"] for reader in readers)

    assert calls(lambda: run(200)) < 4.5 * calls(lambda: run(50))


def test_stalled_durable_subscribers_cost_nothing_between_sweeps():
    def idle_calls(count):
        world = Storing()
        client = world.client("s", "b")
        for each in range(count):
            client.subscribe(f"t/{each}", durable=f"d{each}")
        world.kill(client.host)
        publisher = world.client("p", "b")
        for each in range(count):
            world.send(publisher, f"t/{each}", [b"x"])
        world.run_for(2)
        return calls(lambda: world.run_for(5))

    assert idle_calls(40) == pytest.approx(idle_calls(4), rel=0.5)


def test_a_refusal_at_max_durable_costs_the_same_however_many_there_are():
    def refusal_calls(limit):
        world = Storing(max_durable=limit)
        client = world.client("s", "b")
        for each in range(limit):
            client.subscribe("t", durable=f"d{each}")
        offsets = world.brokers["b"].core.log.offsets
        request, answers = Subscribe(0, 0, ["t"], durable="one more"), []
        count = calls(lambda: answers.append(offsets.refusal(request, EVERYTHING)))
        assert answers[0][0] == Code.LIMIT
        return count

    assert refusal_calls(40) == refusal_calls(4)


def test_absent_durable_subscribers_cost_nothing_until_one_can_expire():
    def idle_calls(count):
        world = Storing()
        client = world.client("s", "b")
        for each in range(count):
            client.subscribe("t", durable=f"d{each}")
        client.close()
        world.run_for(2)
        return calls(lambda: world.run_for(5))

    assert idle_calls(40) == pytest.approx(idle_calls(4), rel=0.5)
