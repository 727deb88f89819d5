"""Lets the tests in `released/` find internal names that have moved, since those tests are never edited.

None of these names is public. `released/api_python.txt` lists the ones that are.
"""

import sys
from importlib import import_module

from pubsub_udp.sim.disks import SimulatedDisk

MODULES = {
    "broker.journal.enrolments": "broker.log.registry",
    "broker.network.arrivals": "cluster.tree.local_delivery",
    "broker.ring.memory": "cluster.ring.saved_state",
    "ring.placement": "cluster.ring.placement",
    "routing.bloom": "cluster.tree.models.bloom",
    "routing.topology": "cluster.tree.topology",
}
NAMES = {
    "store.sqlite": {"SqliteShelf": "SqliteStorage"},
    "transport.sealed_handshake": {"SealedAnswer": "SealedResponder", "SealedCall": "SealedInitiator"},
    "wire.copies": {"Enrolment": "SubscriptionRecord", "Place": "CommittedOffset"},
    "wire.peering": {"Line": "RemoteSubscription", "Supply": "RemoteAdvertisement"},
}


def add_former_names():
    for former, present in MODULES.items():
        sys.modules[f"pubsub_udp.{former}"] = import_module(f"pubsub_udp.{present}")
    for path, names in NAMES.items():
        module = import_module(f"pubsub_udp.{path}")
        for former, present in names.items():
            setattr(module, former, getattr(module, present))
    SimulatedDisk.shelf = property(fset=lambda disk, storage: setattr(disk, "storage", storage))
