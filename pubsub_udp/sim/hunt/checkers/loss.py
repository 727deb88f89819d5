"""No silent loss, and no report of loss where there was no cause for any."""

from contextlib import suppress
from typing import Final

from pubsub_udp.sim.hunt.scene import Checker
from pubsub_udp.sim.hunt.workload import Watcher

PATIENCE: Final = 15.0


class Loss(Checker):
    promise = "no silent loss"

    def after(self) -> None:
        plan, overlay, workload, mishaps = self.scene
        with suppress(TimeoutError):
            overlay.run_until(lambda: all(map(self._is_accounted_for, workload.watchers)), PATIENCE)
        for name, client in workload.publishers.items():
            self.require(client.node.publisher.is_settled, f"some of {name}'s messages were refused")
        may_lose = plan.has_small_queues or (mishaps.has_crashed and not plan.survives_crashes)
        for watcher in workload.watchers:
            missing, gaps = self._missing(watcher), watcher.reader.gaps
            complaint = f"{watcher.title} lacks {missing}, and was told {gaps}"
            self.require(self._is_accounted_for(watcher), complaint)
            self.require(may_lose or not gaps, complaint)
            if not watcher.owed_after:  # it has been there from the start
                self.require(watcher.reader.missed <= len(missing), complaint)

    def _missing(self, watcher: Watcher) -> list[tuple[str, str, int]]:
        got = {(each.publisher, each.topic, each.index) for each in watcher.reader.messages}
        return [
            (*stream, index)
            for stream, count in self.scene.workload.published.items()
            for index in range((watcher.owed_after or {}).get(stream, 0) + 1, count + 1)
            if watcher.wants(stream[1], index) and (*stream, index) not in got
        ]

    def _is_accounted_for(self, watcher: Watcher) -> bool:
        reader = watcher.reader
        is_vague = any(gap.count is None for gap in reader.gaps)
        return watcher.owed_after is not None and (is_vague or len(self._missing(watcher)) <= reader.missed)
