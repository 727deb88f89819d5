"""Run long days on bad and metered links in the simulator. Each proof fails if its claim does not hold."""

import click

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from tests.traffic import publish_steadily
from tests.transport.long_links import CLEAN, MONTH, LongLink, Nat
from tools.broker_processes import require

DAY = 86400
SENSORS = 8


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--seed", default=0)
def liveness(seed: int) -> None:
    """Healthy sensors spend a day at 600 ms and 20% loss. Half of them publish every 10 s."""
    world = World(seed, Faults(delay=0.3, loss=0.2))
    sensors = [world.client(f"sensor{number}") for number in range(SENSORS)]
    world.run_until(lambda: all(each.node.is_connected for each in sensors))
    for sensor in sensors[::2]:
        publish_steadily(world, sensor, "readings", [bytes(20)] * (DAY // 10), 10)
    world.run_for(DAY)
    departures = [line for line in world.log.lines if "departed" in line or "lost the" in line]
    click.echo(f"{SENSORS} sensors, one day: {len(departures)} departures or lost connections")
    require(not departures, "\n".join(departures))


@main.command()
def costs() -> None:
    """What a sealed, metered client costs in IP bytes, both ways, at a round trip of 100 ms."""
    world = _metered()
    world.far.publish("sensors/7/temp", [bytes(20)])
    world.run_for(30)
    _check("to connect and publish once", world.take_bytes(), 2500)
    world.partition("far", "broker")
    publish_steadily(world, world.far, "sensors/7/temp", [bytes(20)] * 24, 10)
    world.run_for(240)
    _check("an outage of 240 s", world.take_bytes(), 6000)
    _check("an idle month", _idle_month(_metered()), 8e6)
    world = _metered()
    Nat(world, 30, keeps_port=False)
    click.echo(f"an idle month of a publisher, with a NAT that forgets after 30 s: {_idle_month(world):,.0f}")
    for timeout in (None, 30, 20, 10):
        world = _metered()
        world.far.subscribe("commands")
        if timeout:
            Nat(world, timeout, keeps_port=False)
        nat = f"a NAT that forgets after {timeout} s" if timeout else "no NAT"
        click.echo(f"an idle month of a subscriber, with {nat}: {_idle_month(world):,.0f}")


def _metered() -> LongLink:
    world = LongLink(CLEAN, sealed=True, link="metered")
    world.kill(world.near.host)
    return world


def _idle_month(world: LongLink) -> float:
    """Return thirty times the bytes of a day."""
    world.take_bytes()
    world.run_for(DAY)
    return world.take_bytes() * MONTH / DAY


def _check(what: str, size: float, most: float) -> None:
    click.echo(f"{what}: {size:,.0f}")
    require(size <= most, f"{what} costs over {most:,.0f} bytes")


if __name__ == "__main__":
    main()
