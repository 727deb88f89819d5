"""In order, once."""

from pubsub_udp.sim.hunt.scene import Checker, Scene
from pubsub_udp.sim.hunt.workload import StreamName, Watcher


class Order(Checker):
    promise = "in order, once"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._checked: dict[Watcher, int] = {}
        self._reached: dict[tuple[Watcher, StreamName], int] = {}

    def during(self) -> None:
        for watcher in self.scene.workload.watchers:
            messages = watcher.reader.messages
            for message in messages[self._checked.get(watcher, 0) :]:
                index, stream = int(message.payload), (message.publisher, message.topic)
                before, self._reached[watcher, stream] = self._reached.get((watcher, stream), 0), index
                self.require(
                    index > before or self._may_repeat(watcher),
                    f"{watcher.title} got {index} of {stream} after {before}",
                )
                self.require(watcher.wants(message.topic, index), f"{watcher.title} got {index} of {stream}")
            self._checked[watcher] = len(messages)

    def _may_repeat(self, watcher: Watcher) -> bool:
        """Damage can cost a durable subscription its place, and its client remembers cursors only so long."""
        plan, overlay, _, mishaps = self.scene
        return watcher.is_durable and mishaps.has_rotted and overlay.now > plan.horizons.cursor_lifetime

    after = during
