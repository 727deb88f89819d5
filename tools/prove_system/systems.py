"""Four systems run side by side, because a broker has only one routing model."""

from typing import Final

from tools.prove_system.plan import KEEP, Broker, Client, Link, System

SATELLITE: Final = ("--delay=300", "--loss=10")
CELLULAR: Final = ("--delay=50", "--jitter=10", "--loss=5", "--burst=3", "--duplicate=1", "--reorder=1")
WORKER: Final = {"durable": "workers", "group": "workers", "ack": "manual"}
METERED: Final = {"link": "metered"}
# Each visit adds about 1 KiB to bounded tables that have no setting and take hours to fill: a broker's caches
# of addresses and of `$clients/` topics, and each subscriber's cursors. This rate keeps that within the
# tolerance for memory.
VISITS: Final = 0.2

# Both brokers have a store, so only a plain subscription at the one that is killed may have a gap.
EDGE: Final = System(
    "edge",
    "advertise",
    has_stores=True,
    has_keys=True,
    brokers=(
        Broker("hub", has_mqtt=True, flags=(f"--keep={KEEP}s",)),
        Broker("edge", peers=("uplink",), has_mqtt=True),
    ),
    links=(Link("uplink", "hub", SATELLITE), Link("radio", "edge", CELLULAR)),
    clients=(
        Client("metered-sensor", "blocking", "radio", rate=0.5, has_spool=True, connect=METERED),
        Client("sensor", "trio", "radio", rate=2, has_spool=True, connect={"repair": "max"}),
        Client("killed-sensor", "asyncio", "radio", rate=1, has_spool=True),
        Client("mqtt-edge", "mqtt", "edge", rate=0.5, subscribe={}),
        Client("mqtt-hub", "mqtt", "hub", rate=1, subscribe={}, qos=1),
        Client("worker", "asyncio", "hub", subscribe=WORKER),
        Client("killed-worker", "asyncio", "hub", subscribe=WORKER),
        Client("archive", "blocking", "hub", subscribe={"durable": "archive"}),
        Client("historian", "trio", "hub", rate=VISITS, subscribe={}, is_visitor=True, since=20),
    ),
    faults=(
        (("kill", "edge"), ("cut", "uplink"), ("stop", "hub"), ("long cut", "uplink"), ("kill", "edge")),
        (
            ("kill", "killed-sensor"),
            ("kill", "killed-worker"),
            ("long cut", "radio"),
            ("stop", "worker"),
            ("stop", "mqtt-hub"),
            ("cut", "radio"),
            ("stop", "archive"),
        ),
    ),
)

# The brokers form a triangle, so a cut moves the traffic to the spare link.
FLOOD: Final = System(
    "flood",
    "flood",
    brokers=(
        Broker("flood-a"),
        Broker("flood-old", peers=("flood-a",), form="released"),
        Broker("flood-c", peers=("flood-link", "flood-old")),
    ),
    links=(Link("flood-link", "flood-a", CELLULAR),),
    clients=(
        Client("old-client", "trio", "flood-a", rate=2, subscribe={}, form="released", may_have_gaps=True),
        Client("at-old-broker", "asyncio", "flood-old", rate=2, subscribe={}, may_have_gaps=True),
        Client("flood-plain", "blocking", "flood-c", rate=2, subscribe={}, form="plain", may_have_gaps=True),
        Client(
            "flood-visitor",
            "asyncio",
            "flood-a",
            rate=VISITS,
            subscribe={},
            is_visitor=True,
            may_have_gaps=True,
        ),
    ),
    faults=(
        (("kill", "flood-c"), ("cut", "flood-link"), ("stop", "flood-a"), ("stop", "flood-link")),
        (("stop", "old-client"), ("stop", "flood-plain")),
    ),
)

RENDEZVOUS: Final = System(
    "rendezvous",
    "rendezvous",
    brokers=(
        Broker("a-root", form="plain"),
        Broker("far-leaf", peers=("far-link",)),
        Broker("metered-leaf", peers=("far-link",), flags=("--link=metered",)),
        Broker("near-leaf", peers=("a-root",)),
    ),
    links=(Link("far-link", "a-root", SATELLITE),),
    clients=(
        Client("far-client", "trio", "far-leaf", rate=2, subscribe={}, form="plain", may_have_gaps=True),
        Client("leaf-client", "trio", "metered-leaf", rate=0.5, subscribe={}, may_have_gaps=True),
        Client("near-client", "blocking", "near-leaf", rate=2, subscribe={}, may_have_gaps=True),
        Client("metered", "asyncio", "far-link", rate=0.5, subscribe={}, connect=METERED, may_have_gaps=True),
    ),
    faults=(
        (("kill", "near-leaf"), ("long cut", "far-link"), ("stop", "a-root"), ("cut", "far-link")),
        (("stop", "far-client"), ("stop", "near-client")),
    ),
)

# One member fails at a time, so nobody may have a gap.
RING: Final = System(
    "ring",
    "ring",
    has_stores=True,
    brokers=(
        Broker("ring-a", has_mqtt=True),
        Broker("ring-b", peers=("ring-a",)),
        Broker("ring-c", peers=("ring-a",)),
    ),
    links=(),
    clients=(
        Client("ring-client", "trio", "ring-a", rate=2, subscribe={}),
        Client("ring-sensor", "blocking", "ring-a", rate=1, has_spool=True),
        Client("ring-worker", "asyncio", "ring-a", subscribe=WORKER),
        Client("ring-archive", "trio", "ring-a", subscribe={"durable": "archive"}),
        Client("ring-mqtt", "mqtt", "ring-a", rate=0.5, subscribe={}, qos=1),
        Client("ring-visitor", "trio", "ring-a", rate=VISITS, subscribe={}, is_visitor=True),
    ),
    faults=(
        (("kill", "ring-b"), ("kill", "ring-c"), ("stop", "ring-a"), ("stop", "ring-b")),
        (("kill", "ring-archive"), ("stop", "ring-client"), ("stop", "ring-worker")),
    ),
)

SYSTEMS: Final = {each.name: each for each in (EDGE, FLOOD, RENDEZVOUS, RING)}
