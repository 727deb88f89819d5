"""What can befall a trial's hosts and links. A new kind is a function here, and a line in `choose`."""

from itertools import product
from random import Random

from pubsub_udp.sim.hunt.mishaps import Mishap, Mishaps, Waits
from pubsub_udp.sim.hunt.plan import Plan
from pubsub_udp.sim.hunt.storage_mishaps import (
    fail_writes,
    fill_disks,
    restart_with_another_date,
    rot,
    step_clock,
)


def choose(plan: Plan, random: Random) -> list[Mishap]:
    has_links = bool(plan.links)
    weights: dict[Mishap, float] = {
        cut_client: 1,
        rebind_client: 1,
        suspend_client: 1,
        stall_subscriber: 1,
        cut_link: 2 * has_links,
        partition: has_links,
        fail_writes: plan.has_stores,
        step_clock: plan.has_stores,
    }
    broker_weights: dict[Mishap, float] = {
        restart: 2,
        restart_in_partition: 3 * has_links,
        join_in_partition: has_links,
        restart_with_another_date: 1.5 * plan.has_stores,
        rot: 3 * plan.has_stores,
    }
    most_broker_mishaps = 1 if plan.shape == "ring" else 2  # Without stores, it survives one crash at a time.
    return [
        *random.choices(list(weights), list(weights.values()), k=random.randint(1, 3)),
        *random.choices(
            list(broker_weights), list(broker_weights.values()), k=random.randint(0, most_broker_mishaps)
        ),
        *[fill_disks] * (plan.has_stores and random.random() < 0.35),
    ]


def cut_client(mishaps: Mishaps) -> Waits:
    client = [mishaps.random.choice(mishaps.workload.clients).host.address[0]]
    sides = mishaps.random.sample([client, mishaps.brokers], 2)
    with mishaps.cut(product(sides[0], sides[1])) as what:
        yield from mishaps.outage(what)


def rebind_client(mishaps: Mishaps) -> Waits:
    host = mishaps.random.choice(mishaps.workload.clients).host
    mishaps.overlay.move(host, (host.address[0], host.address[1] + 1000))
    mishaps.tell(f"{host.address[0]} has a new port")
    yield 0


def suspend_client(mishaps: Mishaps) -> Waits:
    host = mishaps.random.choice(mishaps.workload.clients).host
    host.suspended = True
    yield from mishaps.outage(f"{host.address[0]} is suspended")
    host.suspended = False
    mishaps.overlay.wake(host)


def stall_subscriber(mishaps: Mishaps) -> Waits:
    watcher = mishaps.random.choice(mishaps.workload.watchers)
    watcher.reader.appetite = 0
    yield from mishaps.outage(f"{watcher.title} takes nothing")
    watcher.reader.appetite = float("inf")
    mishaps.overlay.wake_all()


def cut_link(mishaps: Mishaps) -> Waits:
    one, other = mishaps.random.sample(mishaps.random.choice(mishaps.plan.links), 2)
    with mishaps.cut([(one, other)]) as what:
        yield from mishaps.outage(what)


def partition(mishaps: Mishaps) -> Waits:
    with mishaps.cut(_across(mishaps, _pick_broker(mishaps))) as what:
        yield from mishaps.outage(what)


def restart(mishaps: Mishaps) -> Waits:
    name = mishaps.random.choice(mishaps.plan.brokers)
    yield from mishaps.stop(name)
    yield from mishaps.outage(f"{name} is down")
    yield from mishaps.start(name)


def restart_in_partition(mishaps: Mishaps) -> Waits:
    """The partition begins before the broker stops, or while it is down. It may stop again before it ends."""
    name, random = _pick_broker(mishaps), mishaps.random
    if is_down := random.random() < 0.5:
        yield from mishaps.stop(name)
    with mishaps.cut(_across(mishaps, name)) as what:
        if not is_down:
            yield from mishaps.outage(what, at_most=5)
            yield from mishaps.stop(name)
        yield from mishaps.start(name)
        yield from mishaps.outage(what, at_least=2)
        if mishaps.plan.is_routed and random.random() < 0.4:
            yield from mishaps.stop(name)
            yield from mishaps.start(name)


def join_in_partition(mishaps: Mishaps) -> Waits:
    """A new broker calls one side of a partition, or is cut off alone. In a network it has clients."""
    random, plan, peer = mishaps.random, mishaps.plan, _pick_broker(mishaps)
    name = f"b{len(mishaps.brokers)}"
    mishaps.brokers.append(name)
    mishaps.overlay.links.append((name, peer))
    with mishaps.cut(_across(mishaps, name)) as what:
        yield from mishaps.start(name)
        if plan.is_routed:
            mishaps.workload.add_clients_at(name)
        yield from mishaps.outage(what, at_least=2)
        # Without a store, nothing would show that a broker ran which no other has ever met.
        if plan.is_routed and plan.has_stores and random.random() < 0.4:
            yield from mishaps.stop(name)
            yield from mishaps.start(name)


def _pick_broker(mishaps: Mishaps) -> str:
    """Prefer one that has a publisher, since what it confirms is at stake."""
    return mishaps.random.choice([*mishaps.plan.brokers, *2 * mishaps.workload.first_publishers_brokers])


def _across(mishaps: Mishaps, name: str) -> list[tuple[str, str]]:
    """Return the pairs between this broker, with perhaps some others, and all the rest."""
    others = [each for each in mishaps.brokers if each != name]
    mishaps.random.shuffle(others)
    count = mishaps.random.randrange(len(others))
    return list(product([name, *others[:count]], others[count:]))
