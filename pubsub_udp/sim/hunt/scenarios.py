"""These scenarios break a trial's hosts and links. A new one is a function here, and a line in `choose`."""

from itertools import product
from random import Random

from pubsub_udp.sim.hunt.fault_injector import FaultInjector, Scenario, Waits
from pubsub_udp.sim.hunt.plan import Plan
from pubsub_udp.sim.hunt.storage_scenarios import (
    corrupt_store,
    fail_writes,
    fill_disks,
    restart_with_another_date,
    step_clock,
)


def choose(plan: Plan, random: Random) -> list[Scenario]:
    has_links = bool(plan.links)
    weights: dict[Scenario, float] = {
        cut_client: 1,
        rebind_client: 1,
        suspend_client: 1,
        stall_subscriber: 1,
        cut_link: 2 * has_links,
        partition: has_links,
        fail_writes: plan.has_stores,
        step_clock: plan.has_stores,
    }
    broker_weights: dict[Scenario, float] = {
        restart: 2,
        restart_in_partition: 3 * has_links,
        join_in_partition: has_links,
        restart_with_another_date: 1.5 * plan.has_stores,
        corrupt_store: 3 * plan.has_stores,
    }
    most_broker_scenarios = (
        1 if plan.shape == "ring" else 2
    )  # Without stores, it survives one crash at a time.
    return [
        *random.choices(list(weights), list(weights.values()), k=random.randint(1, 3)),
        *random.choices(
            list(broker_weights), list(broker_weights.values()), k=random.randint(0, most_broker_scenarios)
        ),
        *[fill_disks] * (plan.has_stores and random.random() < 0.35),
    ]


def cut_client(injector: FaultInjector) -> Waits:
    client = [injector.random.choice(injector.workload.clients).host.address[0]]
    sides = injector.random.sample([client, injector.brokers], 2)
    with injector.cut(product(sides[0], sides[1])) as what:
        yield from injector.outage(what)


def rebind_client(injector: FaultInjector) -> Waits:
    host = injector.random.choice(injector.workload.clients).host
    injector.overlay.move(host, (host.address[0], host.address[1] + 1000))
    injector.record(f"{host.address[0]} has a new port")
    yield 0


def suspend_client(injector: FaultInjector) -> Waits:
    host = injector.random.choice(injector.workload.clients).host
    host.suspended = True
    yield from injector.outage(f"{host.address[0]} is suspended")
    host.suspended = False
    injector.overlay.wake(host)


def stall_subscriber(injector: FaultInjector) -> Waits:
    tracked = injector.random.choice(injector.workload.tracked_subscriptions)
    tracked.reader.appetite = 0
    yield from injector.outage(f"{tracked.title} takes nothing")
    tracked.reader.appetite = float("inf")
    injector.overlay.wake_all()


def cut_link(injector: FaultInjector) -> Waits:
    one, other = injector.random.sample(injector.random.choice(injector.plan.links), 2)
    with injector.cut([(one, other)]) as what:
        yield from injector.outage(what)


def partition(injector: FaultInjector) -> Waits:
    with injector.cut(_across(injector, _pick_broker(injector))) as what:
        yield from injector.outage(what)


def restart(injector: FaultInjector) -> Waits:
    name = injector.random.choice(injector.plan.brokers)
    yield from injector.stop(name)
    yield from injector.outage(f"{name} is down")
    yield from injector.start(name)


def restart_in_partition(injector: FaultInjector) -> Waits:
    """Restart a broker during a partition.

    The partition begins before it stops or while it is down, and it may stop again before the partition ends.
    """
    name, random = _pick_broker(injector), injector.random
    if is_down := random.random() < 0.5:
        yield from injector.stop(name)
    with injector.cut(_across(injector, name)) as what:
        if not is_down:
            yield from injector.outage(what, at_most=5)
            yield from injector.stop(name)
        yield from injector.start(name)
        yield from injector.outage(what, at_least=2)
        if injector.plan.is_routed and random.random() < 0.4:
            yield from injector.stop(name)
            yield from injector.start(name)


def join_in_partition(injector: FaultInjector) -> Waits:
    """A new broker calls one side of a partition, or is cut off alone. In a network it has clients."""
    random, plan, peer = injector.random, injector.plan, _pick_broker(injector)
    name = f"b{len(injector.brokers)}"
    injector.brokers.append(name)
    injector.overlay.links.append((name, peer))
    with injector.cut(_across(injector, name)) as what:
        yield from injector.start(name)
        if plan.is_routed:
            injector.workload.add_clients_at(name)
        yield from injector.outage(what, at_least=2)
        # Without a store, nothing would show that a broker ran which no other has ever met.
        if plan.is_routed and plan.has_stores and random.random() < 0.4:
            yield from injector.stop(name)
            yield from injector.start(name)


def _pick_broker(injector: FaultInjector) -> str:
    """Pick a broker. Prefer one that has a publisher, since what it confirms is at stake."""
    return injector.random.choice([*injector.plan.brokers, *2 * injector.workload.first_publishers_brokers])


def _across(injector: FaultInjector, name: str) -> list[tuple[str, str]]:
    """Return the pairs between this broker, with perhaps some others, and all the rest."""
    others = [each for each in injector.brokers if each != name]
    injector.random.shuffle(others)
    count = injector.random.randrange(len(others))
    return list(product([name, *others[:count]], others[count:]))
