"""Makes room in a full spool, or decides that a new message has to wait or is refused.

What was set aside goes first. Next go the messages of topics that the broker forbids, which would otherwise
fill the spool for good. All others are dropped only if the spool's `overflow` says so.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from pubsub_udp.client.spool.dropping import DropQueue
from pubsub_udp.client.spool.inventory import Inventory
from pubsub_udp.client.spool.options import SpoolOptions
from pubsub_udp.client.spool.storage import STREAM_OVERHEAD
from pubsub_udp.client.spool.topic import SpooledTopic
from pubsub_udp.errors import SpoolFull
from pubsub_udp.text import counted
from pubsub_udp.transport.node import Logger

WARNING_INTERVAL: Final = 600.0
# A full spool frees this share of itself at a time, but at most so many bytes, which saves commits.
DROPPED_SHARE: Final = 1 / 64
MOST_DROPPED: Final = 64 << 10


class SizeLimit:
    def __init__(
        self,
        inventory: Inventory,
        options: SpoolOptions,
        on_dropped: Callable[[SpooledTopic, float], None],
        log: Logger,
    ) -> None:
        self._inventory = inventory
        self._title = inventory.storage.title
        self._options = options
        self._on_dropped = on_dropped
        self._log = log
        self._forbidden = DropQueue(inventory.storage, lambda topic: topic.is_forbidden)
        self._all = DropQueue(inventory.storage, lambda topic: True)
        self._warned_at: dict[str, float] = {}

    def watch(self, topic: SpooledTopic) -> None:
        """Note that the topic may have more to drop than before."""
        self._all.add(topic)
        if topic.is_forbidden:
            self._forbidden.add(topic)

    def forget_closed_topics(self) -> None:
        for queue in (self._forbidden, self._all):
            if len(queue) > 2 * len(self._inventory.topics):
                queue.prune()

    def make_room(self, topic: SpooledTopic, weight: int, now: float) -> bool:
        """Return whether there is room now. Raise `SpoolFull` unless it makes sense to wait for it."""
        inventory, size, overflow = self._inventory, self._options.size, self._options.overflow
        if weight + STREAM_OVERHEAD > size:
            raise SpoolFull(
                f"the message is larger than {self._title}, which holds {size:,.0f} bytes;"
                " raise --spool-size (spool_size=)"
            )
        room = size - weight
        goal = room - min(size * DROPPED_SHARE, MOST_DROPPED)
        if inventory.weight > room and inventory.set_aside_weight:
            self._discard_set_aside(inventory.weight - goal)
        if inventory.weight > room and (overflow == "drop" or not topic.is_forbidden):
            self._drop(self._forbidden, inventory.weight - goal, now)
        if inventory.weight > room and overflow == "drop":
            self._drop(self._all, inventory.weight - goal, now)
        if inventory.weight <= room:
            return True
        if overflow == "wait" and not topic.is_forbidden:
            self._warn("publishing waits until a broker has confirmed some of its messages", now)
            return False
        if overflow == "drop" and any(
            each.in_flight and not each.refusal for each in inventory.topics.values()
        ):
            return False
        cause = f", and {topic.refusal}" if topic.refusal else ""
        raise SpoolFull(
            f"{self._title} is full, with {counted(inventory.count, 'message')}{cause};"
            " send them to a broker, or raise --spool-size (spool_size=)"
        )

    def _discard_set_aside(self, weight: float) -> None:
        count, freed = self._inventory.storage.discard_set_aside(weight)
        self._inventory.set_aside_weight -= freed
        self._inventory.weight -= freed
        self._log.warning("%s is full, and deletes %s set aside", self._title, counted(count, "message"))

    def _drop(self, queue: DropQueue, weight: float, now: float) -> None:
        dropped = queue.drop_oldest(weight)
        self._inventory.weight -= sum(each.weight for each in dropped)
        for topic, stream in {(each.topic, each.stream): None for each in dropped}:
            if stream.number in topic.streams and stream is not topic.oldest:
                self._inventory.remove_if_finished(topic, stream)
            self._on_dropped(topic, now)
        if dropped:
            self._warn("drops its oldest messages; subscribers get a gap", now)

    def _warn(self, consequence: str, now: float) -> None:
        if now >= self._warned_at.get(consequence, -inf) + WARNING_INTERVAL:
            self._warned_at[consequence] = now
            self._log.warning("%s is full, and %s", self._title, consequence)
