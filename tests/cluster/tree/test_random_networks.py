from random import Random

import pytest

from pubsub_udp.matching.covering import pattern_matches
from pubsub_udp.sim.faults import Faults
from tests.cluster.tree.graphs import advertise, assert_tables_empty, in_every_model, random_links, settled

TOPICS = ["a/x", "a/y", "b/x"]
PATTERNS = [*TOPICS, "a/+", "+/x", "#"]
OPERATORS = {"=": int.__eq__, "!=": int.__ne__, "<": int.__lt__, ">=": int.__ge__}


def random_conditions(random):
    return [
        (random.choice("pq"), random.choice(list(OPERATORS)), random.randrange(4))
        for _ in range(random.randrange(3))
    ]


def written(conditions):
    return " and ".join(f"{name} {sign} {value}" for name, sign, value in conditions) or None


def holds(conditions, attributes):
    return all(
        name in attributes and OPERATORS[sign](attributes[name], value) for name, sign, value in conditions
    )


class Scene:
    """Lets clients come and go, and predicts their messages by trying every subscription."""

    def __init__(self, overlay, random):
        self.overlay, self.random = overlay, random
        self.clients, self.advertised, self.subscriptions, self.expected = {}, {}, {}, {}
        self.count = 0

    def some_client(self):
        name = f"c{self.random.randrange(8)}"
        if name not in self.clients:
            self.clients[name] = self.overlay.client(name, self.random.choice(list(self.overlay.brokers)))
        return self.clients[name]

    def subscribe(self):
        client, pattern, conditions = (
            self.some_client(),
            self.random.choice(PATTERNS),
            random_conditions(self.random),
        )
        reader = client.subscribe(pattern, where=written(conditions))
        self.subscriptions[reader], self.expected[reader] = (client, pattern, conditions), []

    def unsubscribe(self):
        if self.subscriptions:
            reader = self.random.choice(list(self.subscriptions))
            self.await_deliveries()
            self.subscriptions.pop(reader)[0].unsubscribe(reader)

    def advertise(self):
        client, topic, conditions = (
            self.some_client(),
            self.random.choice(TOPICS),
            random_conditions(self.random),
        )
        advertise(client, self.overlay, topic, written(conditions))
        self.advertised.setdefault((client, topic), []).append(conditions)

    def publish(self):
        client, topic = self.some_client(), self.random.choice(TOPICS)
        for _ in range(self.random.choice([1, 12])):
            attributes = {name: self.random.randrange(4) for name in "pq" if self.random.random() < 0.8}
            if any(holds(each, attributes) for each in self.advertised.get((client, topic), [[]])):
                self.count += 1
                client.publish(topic, [b"%d" % self.count], attributes=attributes)
                for reader, (_, pattern, conditions) in self.subscriptions.items():
                    if pattern_matches(pattern, topic) and holds(conditions, attributes):
                        self.expected[reader].append(b"%d" % self.count)
        self.overlay.run_until(lambda: client.is_flushed)

    def leave(self):
        if self.clients:
            self.await_deliveries()
            client = self.clients.pop(self.random.choice(list(self.clients)))
            self.subscriptions = {
                key: each for key, each in self.subscriptions.items() if each[0] is not client
            }
            client.close()

    def await_deliveries(self):
        self.overlay.run_until(
            lambda: all(len(each.messages) >= len(self.expected[each]) for each in self.expected)
        )


@in_every_model
@pytest.mark.parametrize("covering", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_deliveries_equal_a_brute_force_matchers_and_tables_end_empty(routing, covering, seed):
    random = Random(seed)
    faults = Faults(delay=0.003, jitter=0.002, loss=0.05 * (seed % 2), reorder=0.05, duplicate=0.02)
    links = random_links(random, random.randint(2, 9), random.randrange(5))
    scene = Scene(settled(links, seed=seed, faults=faults, routing=routing, covering=covering), random)
    steps = [scene.subscribe, scene.unsubscribe, scene.advertise, scene.publish, scene.leave]
    for step in random.choices(steps, [6, 3, 2, 8, 1], k=120):
        step()
    while scene.clients:
        scene.leave()
    assert sum(map(len, scene.expected.values())) > 50
    for reader, payloads in scene.expected.items():
        assert sorted(reader.payloads, key=int) == payloads
        assert not reader.gaps
    scene.overlay.settle()
    assert_tables_empty(scene.overlay)
