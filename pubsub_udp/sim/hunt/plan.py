"""A plan holds the brokers, the links and the settings that a seed picks."""

from dataclasses import dataclass
from random import Random
from typing import Final

from pubsub_udp.broker.keys import Key
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.hunt.horizons import FAR, NEAR, Horizons
from pubsub_udp.wire.handshake import ALL_CAPABILITIES, Capability

_SHAPE_WEIGHTS: Final = {"alone": 42, "advertise": 20, "flood": 12, "rendezvous": 14, "ring": 12}
SMALL_QUEUE: Final = 30_000
# On the small disk, a store always works as it does when space is tight.
DISK_SIZES: Final = (8 << 20, 1 << 30)
KEY: Final = Key(name="key", secret=bytes(32), publish=("#",), subscribe=("#",), peer=True)


@dataclass(frozen=True)
class Plan:
    shape: str
    brokers: list[str]
    links: list[tuple[str, str]]
    faults: Faults
    has_stores: bool
    is_sealed: bool
    is_near_wrap: bool
    has_small_queues: bool
    covering: bool
    horizons: Horizons
    disk_size: int
    mixes_capabilities: bool  # Some nodes speak as the first release does, or lack only a feature.
    has_metered_clients: bool
    repair: str  # the brokers'

    def capabilities_of_a_node(self, random: Random) -> int:
        if not self.mixes_capabilities:
            return ALL_CAPABILITIES
        return random.choice([0, 0, Capability.COMPACT, ALL_CAPABILITIES, ALL_CAPABILITIES])

    @property
    def is_routed(self) -> bool:
        return self.shape not in ("alone", "ring")

    @property
    def survives_crashes(self) -> bool:
        return self.shape == "ring" or (self.shape == "alone" and self.has_stores)

    @property
    def keeps_backlogs(self) -> bool:
        """Return whether all brokers of a routed network keep in their stores what the others miss."""
        return self.is_routed and self.has_stores and not self.mixes_capabilities


def make_plan(random: Random) -> Plan:
    (shape,) = random.choices(list(_SHAPE_WEIGHTS), list(_SHAPE_WEIGHTS.values()))
    count = {"alone": 1, "ring": random.choice([3, 3, 4])}.get(shape) or random.randint(2, 5)
    brokers = [f"b{number}" for number in range(count)]
    links = [(name, random.choice(brokers[:position])) for position, name in enumerate(brokers) if position]
    if shape == "ring":
        links = [(name, other) for position, name in enumerate(brokers) for other in brokers[:position]]
    elif count > 2:
        links += [(brokers[-1], random.choice(brokers[:-1])) for _ in range(random.randrange(3))]
    delay = random.choice([0.0005, 0.005, 0.03])
    faults = Faults(
        delay=delay,
        jitter=delay * random.random(),
        loss=random.choice([0, 0.02, 0.08] if shape == "ring" else [0, 0.02, 0.1, 0.2]),
        burst=random.choice([1, 1, 2]),
        reorder=random.choice([0, 0.1]),
        duplicate=random.choice([0, 0.1]),
        duplicate_delay=random.choice([0, 3]),
        bandwidth=random.choice([2e6, float("inf")]),
        mtu=random.choice([700, 1232, 1400, 1400, 1400, 1400]),
    )
    has_stores, is_sealed, is_near_wrap, has_small_queues, covering = (
        random.random() < chance for chance in (0.4, 0.3, 0.3, 0.25, 0.7)
    )
    horizons = NEAR if random.random() < 0.4 else FAR
    return Plan(
        shape,
        brokers,
        links,
        faults,
        has_stores,
        is_sealed,
        is_near_wrap,
        has_small_queues,
        covering,
        horizons,
        random.choice(DISK_SIZES),
        random.random() < 0.35,
        random.random() < 0.15,
        random.choice(["auto", "auto", "max"]),
    )
