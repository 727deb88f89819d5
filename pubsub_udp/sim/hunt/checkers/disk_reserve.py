"""Room is reserved: a store never writes more than its disk has, and takes no messages into its reserve."""

from functools import partial
from typing import Final

from pubsub_udp.broker.log.storage import Entry, Job
from pubsub_udp.cluster.ring.cluster import RingCluster
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.volume import Volume

NOTICED_WITHIN: Final = 4.0  # The broker has to measure its disk, and in a ring to tell the others.


class DiskReserve(Checker):
    promise = "room is reserved"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        self._full_since: dict[str, float] = {}
        self._offered: dict[str, list[Entry]] = {}  # by broker: the batches of its last job

    def during(self) -> None:
        for name, volume in self.context.overlay.disks.items():
            if isinstance(volume, Volume):
                volume.before_job = partial(self._check, name, volume)

    def _check(self, name: str, volume: Volume, job: Job) -> None:
        now, free = self.context.overlay.now, volume.free
        self.require(volume.lowest_free >= 0, f"{name} has written {-volume.lowest_free} bytes too many")
        # A ring may use half of the reserve to restore the copies of messages that it has confirmed.
        if free >= volume.reserve // (2 if self.context.plan.shape == "ring" else 1):
            self._full_since.pop(name, None)
        full_for = now - self._full_since.setdefault(name, now)
        entries = [
            each
            for topic, each in job.changes.entries
            # The record of an MQTT session is bookkeeping, as a subscription's offsets are.
            if isinstance(each, Entry)
            and SESSION_PREFIX not in topic
            and not self._is_handed_over(name, topic, each)
        ]
        is_new = any(each not in self._offered.get(name, ()) for each in entries)
        self._offered[name] = entries
        self.require(not is_new or full_for < NOTICED_WITHIN, f"{name} takes messages with {free} bytes free")

    def _is_handed_over(self, name: str, topic: str, entry: Entry) -> bool:
        """Return whether it is an older batch that a ring's majority needs, which may use all the reserve.

        A batch is older if its owner could take it before anyone had to notice the full disk.
        """
        broker = self.context.overlay.brokers.get(name)
        epoch_state = (
            broker.cluster.epoch_state if broker and isinstance(broker.cluster, RingCluster) else None
        )
        majority = (
            epoch_state.placement.replicas(topic)[: epoch_state.placement.majority] if epoch_state else ()
        )
        is_older = entry.born < self._full_since[name] + NOTICED_WITHIN
        return is_older and any(each.name == name for each in majority)
