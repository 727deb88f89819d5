"""Count the messages between brokers and the table rows under each routing model, as a Markdown table.

The brokers are the real ones, on the simulator. Every subscriber's messages are checked against a plain
matcher's. Broadcast is not run: it sends each message over every link of the tree, and keeps no table.
"""

from collections import Counter
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import click

from pubsub_udp.sim.overlay import Overlay

MODELS = {
    "advertise": {"routing": "advertise"},
    "advertise, no covering": {"routing": "advertise", "covering": False},
    "flood": {"routing": "flood"},
    "flood, no covering": {"routing": "flood", "covering": False},
    "rendezvous": {"routing": "rendezvous"},
}
ROUTING_CONTROL = {"supply", "line", "registration"}
COLUMNS = ("publications", "routing control", "other control", "all messages", "rows", "most at one broker")
QUIET = 600.0  # the clients' keep-alive; heartbeats are not counted, and cost time to simulate


class Interest(NamedTuple):
    topic: str
    above: int | None = None  # the filter is `p > above`


class Workload(NamedTuple):
    publishers: list[tuple[str, dict[str, list[int]]]]  # each one's broker, and its values of p by topic
    subscribers: list[tuple[str, list[Interest]]]

    @property
    def messages(self) -> int:
        return sum(len(values) for _, topics in self.publishers for values in topics.values())

    def expected(self, interest: Interest) -> list[tuple[str, int]]:
        return sorted(
            (f"p{number}", index)
            for number, (_, topics) in enumerate(self.publishers)
            for index, value in enumerate(topics.get(interest.topic, ()), 1)
            if interest.above is None or value > interest.above
        )


class Counts(NamedTuple):
    publications: int
    routing_control: int
    other_control: int
    rows: int
    most_rows: int


def prices(random: Random, count: int) -> list[int]:
    return [random.randrange(100) for _ in range(count)]


def feeds(random: Random, brokers: list[str]) -> Workload:
    """Make 5 publishers with a topic each and 200 messages, and 100 subscribers with 2 thresholds each."""
    topics = [f"feed/{number}" for number in range(5)]
    return Workload(
        [(random.choice(brokers), {topic: prices(random, 200)}) for topic in topics],
        [
            (
                random.choice(brokers),
                [Interest(each, random.randrange(70, 99)) for each in random.sample(topics, 2)],
            )
            for _ in range(100)
        ],
    )


def sensors(random: Random, brokers: list[str]) -> Workload:
    """Make 100 publishers, each with 5 messages on 5 of 20 shared topics, and subscribers for 10 topics."""
    topics = [f"kind/{number}" for number in range(20)]
    return Workload(
        [
            (random.choice(brokers), {topic: prices(random, 5) for topic in random.sample(topics, 5)})
            for _ in range(100)
        ],
        [(random.choice(brokers), [Interest(topic)]) for topic in topics[:10]],
    )


def mailboxes(random: Random, brokers: list[str]) -> Workload:
    """Make 300 topics, each with one publisher, one subscriber and 2 messages, on 50 clients of each kind."""
    topics = [f"box/{number}" for number in range(300)]
    wanted = random.sample(topics, len(topics))
    return Workload(
        [(random.choice(brokers), {each: prices(random, 2) for each in topics[n::50]}) for n in range(50)],
        [(random.choice(brokers), [Interest(each) for each in wanted[n::50]]) for n in range(50)],
    )


WORKLOADS: dict[str, Callable[[Random, list[str]], Workload]] = {
    "feeds": feeds,
    "sensors": sensors,
    "mailboxes": mailboxes,
}


def random_links(random: Random, brokers: list[str]) -> list[tuple[str, str]]:
    """Each broker calls one that came before it, and a tenth as many links again make cycles."""
    order = random.sample(brokers, len(brokers))
    tree = [(name, random.choice(order[:position])) for position, name in enumerate(order) if position]
    return tree + [tuple(random.sample(brokers, 2)) for _ in range(len(brokers) // 10)]


def sent_so_far(overlay: Overlay) -> Counter[str]:
    sent: Counter[str] = Counter()
    for broker in overlay.brokers:
        for peer in overlay.status(broker)["peers"]:
            sent.update(peer["control_sent"], publications=peer["publications_sent"])
    return sent


def play(overlay: Overlay, workload: Workload) -> None:
    publishers = [
        (overlay.client(f"p{number}", broker, keepalive=QUIET), topics)
        for number, (broker, topics) in enumerate(workload.publishers)
    ]
    advertising = [
        client.node.advertiser.advertise(topic, None, None, overlay.now)
        for client, topics in publishers
        for topic in topics
    ]
    overlay.run_until(lambda: all(each.outcome for each in advertising))
    readers = []
    for number, (broker, interests) in enumerate(workload.subscribers):
        client = overlay.client(f"s{number}", broker, keepalive=QUIET)
        for interest in interests:
            where = None if interest.above is None else f"p > {interest.above}"
            readers.append((client.subscribe(interest.topic, where=where), interest))
    for client, topics in publishers:
        for topic, values in topics.items():
            for value in values:
                client.publish(topic, [b""], attributes={"p": value})
    overlay.run_until(lambda: all(client.is_flushed for client, _ in publishers))
    overlay.run_for(1.0)
    for reader, interest in readers:
        if sorted((each.publisher, each.index) for each in reader.messages) != workload.expected(interest):
            raise click.ClickException(f"a subscriber of {interest.topic} did not get exactly what matches")


def measure(links: list[tuple[str, str]], workload: Workload, seed: int, settings: dict) -> Counts:
    overlay = Overlay(links, seed, **settings)
    overlay.settle()
    before = sent_so_far(overlay)
    play(overlay, workload)
    sent = sent_so_far(overlay) - before
    publications, routing = sent.pop("publications", 0), sum(sent[kind] for kind in ROUTING_CONTROL)
    rows = [
        sum(row["via"] in overlay.brokers for row in status["advertisements"] + status["subscriptions"])
        for status in map(overlay.status, overlay.brokers)
    ]
    return Counts(publications, routing, sent.total() - routing, sum(rows), max(rows))


def print_row(workload: str, model: str, counts: Counts) -> None:
    figures = (*counts[:3], sum(counts[:3]), *counts[3:])
    click.echo(f"| {workload} | {model} | {' | '.join(f'{each:,}' for each in figures)} |")


@click.command(help=__doc__)
@click.option("--brokers", type=click.IntRange(2), default=100, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
@click.option(
    "--workload", "chosen", type=click.Choice(list(WORKLOADS)), multiple=True, help="[default: all]"
)
def main(brokers: int, seed: int, chosen: tuple[str, ...]) -> None:
    names = [f"b{number}" for number in range(brokers)]
    links = random_links(Random(seed), names)
    click.echo(f"| workload | model | {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * len(COLUMNS)}")
    for title in chosen or WORKLOADS:
        workload = WORKLOADS[title](Random(f"{title} {seed}"), names)
        print_row(title, "broadcast", Counts(workload.messages * (brokers - 1), 0, 0, 0, 0))
        for model, settings in MODELS.items():
            print_row("", model, measure(links, workload, seed, settings))


if __name__ == "__main__":
    main()
