"""Lets the tests in `released/` find internal names that have moved, since those tests are never edited.

None of these names is public. `released/api_python.txt` lists the ones that are.
To write the stores of a new version, run `python -m tests.moved_names FOLDER` in place of `released.stores`.
"""

import runpy
import sys
from dataclasses import astuple
from importlib import import_module
from operator import attrgetter

from pubsub_udp import Client, aio
from pubsub_udp.cluster.ring.placement import ConsistentHash
from pubsub_udp.runtime.client import BaseClient
from pubsub_udp.sim.disks import SimulatedDisk
from pubsub_udp.wire import copies
from pubsub_udp.wire.packet import Packet

MODULES = {
    "broker.journal.enrolments": "broker.log.registry",
    "broker.network.arrivals": "cluster.tree.local_delivery",
    "broker.ring.memory": "cluster.ring.saved_state",
    "ring.placement": "cluster.ring.placement",
    "routing.bloom": "cluster.tree.models.bloom",
    "routing.topology": "cluster.tree.topology",
}
NAMES = {
    "cluster.ring.placement": {"Placement": "ConsistentHash"},
    "broker.log.registry": {"passing_key": "transient_key"},
    "store.sqlite": {"SqliteShelf": "SqliteStorage"},
    "transport.sealed_handshake": {"SealedAnswer": "SealedResponder", "SealedCall": "SealedInitiator"},
    "wire.batch": {"Handling": "DeliveryOptions"},
    "wire.control": {
        "Mark": "ConsumedOffset",
        "decode_credit": "CREDIT.decode",
        "decode_outcome": "OUTCOME.decode",
        "encode_credit": "CREDIT.encode",
        "encode_outcome": "OUTCOME.encode",
    },
    "wire.copies": {
        "Enrolment": "SubscriptionRecord",
        "Era": "EpochEntry",
        "Holding": "ReplicaPosition",
        "Holdings": "ReplicaReport",
        "Place": "CommittedOffset",
        "decode_copy": "COPY.decode",
        "decode_probe": "PROBE.decode",
        "encode_copy": "COPY.encode",
    },
    "wire.peering": {
        "Line": "RemoteSubscription",
        "Supply": "RemoteAdvertisement",
        "Taken": "ChannelReceipt",
        "TopicNews": "TopicUpdate",
        "decode_receipt": "RECEIPT.decode",
        "encode_receipt": "RECEIPT.encode",
    },
    "wire.ring": {"Founder": "FounderCandidate", "Standing": "MemberStatus"},
}


def add_former_names():
    for former, present in MODULES.items():
        sys.modules[f"pubsub_udp.{former}"] = import_module(f"pubsub_udp.{present}")
    for path, names in NAMES.items():
        module = import_module(f"pubsub_udp.{path}")
        for former, present in names.items():
            setattr(module, former, attrgetter(present)(module))
    # A test deletes this method from `Client` to see that it is missed, so it cannot be an inherited one.
    Client.evict = aio.Client.evict = BaseClient.evict
    del BaseClient.evict
    Packet.__iter__ = lambda packet: iter(astuple(packet))
    ConsistentHash.holders = ConsistentHash.replicas
    copies.encode_probe = lambda *fields: copies.PROBE.encode(fields)
    SimulatedDisk.shelf = property(fset=lambda disk, storage: setattr(disk, "storage", storage))


if __name__ == "__main__":
    add_former_names()
    runpy.run_module("tests.released.stores", run_name="__main__")
