"""Measure what a publication costs the broker with 10 subscriptions and with 10,000, of which one matches.

It times the real broker core without sockets: from a publisher's datagram going in, to the ACK, the
confirmation and the subscriber's datagram coming out. Publications go to each subscription in turn.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import click

from pubsub_udp.sim.network import Intercepted
from pubsub_udp.sim.world import World

SIZES = (10, 10_000)
SHAPES = {
    "distinct topics": ("sensors/{}/temp", None),
    "distinct patterns": ("sensors/{}/+", None),
    "equality filters": ("#", "id = {}"),
    "equalities and a range": ("#", 'kind = "temp" and id = {} and celsius > 0'),
}


class Bench:
    def __init__(self, pattern: str, where: str | None, count: int) -> None:
        self.world = World(max_subscriptions=count)
        self.subscriber, self.publisher = self.world.client("s"), self.world.client("p")
        self.spent = 0.0
        self._topic = pattern.replace("+", "temp").replace("#", "readings")
        self._subscriptions = [
            self.subscriber.node.subscriber.subscribe(
                [pattern.format(n)], "wait", 0, where and where.format(n)
            )
            for n in range(count)
        ]
        self._next = 0
        self.world.run_until(lambda: self._subscriptions[-1].confirmed_at is not None)
        broker = self.world.broker
        self.world.broker_host.node = Intercepted(
            broker, receive=self._timed(broker.receive), poll=self._timed(lambda now: list(broker.poll(now)))
        )
        self.microseconds(count)  # opens every channel, which happens only once

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.process_time()
            result = function(*arguments)
            self.spent += time.process_time() - started
            return result

        return timed

    def microseconds(self, publications: int) -> float:
        self.spent = 0.0
        for _ in range(publications):
            number = self._next = (self._next + 1) % len(self._subscriptions)
            inbox, payload = self._subscriptions[number].inbox, number.to_bytes(64)
            attributes = {"kind": "temp", "id": number, "celsius": 21.5}
            self.publisher.publish(self._topic.format(number), [payload], attributes=attributes)
            self.world.run_until(lambda inbox=inbox: inbox.advance(self.world.now, 0))
            if next(inbox.ready).payload != payload:
                raise click.ClickException("a message reached the wrong subscription")
        return self.spent / publications * 1e6


@click.command(help=__doc__)
@click.option("--publications", type=click.IntRange(1), default=2000, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
def main(publications: int, runs: int) -> None:
    click.echo(f"{'microseconds of CPU':<26}{SIZES[0]:>8,}{SIZES[1]:>8,}   ratio")
    ratios = []
    for title, shape in SHAPES.items():
        benches = [Bench(*shape, count) for count in SIZES]
        samples = [[bench.microseconds(publications) for bench in benches] for _ in range(runs)]
        few, many = map(statistics.median, zip(*samples, strict=True))
        ratios.append(many / few)
        click.echo(f"{title:<26}{few:>8.0f}{many:>8.0f}{many / few:>8.2f}")
    if max(ratios) > 2:
        raise click.ClickException("a publication costs more than twice as much with 10,000 subscriptions")


if __name__ == "__main__":
    main()
