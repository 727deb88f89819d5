"""No silent loss, and no report of loss where there was no cause for any."""

from typing import Final

from pubsub_udp.sim.hunt.scene import Checker
from pubsub_udp.sim.hunt.workload import MessageName, StreamName, Watcher

PATIENCE: Final = 15.0
STEP: Final = 0.25
RECOVERY: Final = 3.0  # seconds that an outage can seem to last longer, on a lossy link
METERED_BACKOFF: Final = 1.5  # a metered client notices the end of an outage later


class Loss(Checker):
    promise = "no silent loss"

    def after(self) -> None:
        plan, overlay, workload, mishaps = self.scene
        workload.collect_failures()
        for message, age in workload.failed.items():
            self.require(age > plan.horizons.resend_horizon, f"{message} failed after only {age:.1f} s")
        end = overlay.now + PATIENCE
        while overlay.now < end and not all(map(self._is_accounted_for, workload.watchers)):
            overlay.run_for(STEP)
        for watcher in workload.watchers:
            self.require(watcher.owed_after is not None, f"{watcher.title} was never answered")
            missing, told = self._missing(watcher), f"and was told {watcher.reader.gaps}"
            untold = self._untold(watcher)
            self.require(not untold, f"{watcher.title} lacks {untold}, {told}")
            complaint = f"{watcher.title} lacks {missing}, {told}"
            # A plain subscription is answered on a failing disk, and then a restart may forget it.
            is_forgotten = mishaps.has_lost_writes and not watcher.is_durable and not missing
            self.require(self._may_lose or is_forgotten or self._has_only_early_holes(watcher), complaint)
            for gap in watcher.reader.gaps:
                self.require(gap.reason != "store damaged" or mishaps.has_rotted, complaint)
                # No trial comes near the limits of retention, whatever its wall clocks do.
                self.require(
                    gap.reason != "retention" or not watcher.is_durable or mishaps.has_rotted, complaint
                )
            if not watcher.owed_after:  # it has been there from the start
                self.require(watcher.reader.missed <= len(missing), complaint)

    @property
    def _may_lose(self) -> bool:
        plan, _, _, mishaps = self.scene
        has_joined = len(mishaps.brokers) > len(plan.brokers)
        horizon = plan.horizons.replay_time if plan.is_routed and has_joined else plan.horizons.grace
        return (
            plan.has_small_queues
            or mishaps.has_rotted
            or (mishaps.has_crashed and not plan.survives_crashes)
            or (mishaps.duration + RECOVERY) * (METERED_BACKOFF if plan.has_metered_clients else 1) > horizon
        )

    def _has_only_early_holes(self, watcher: Watcher) -> bool:
        """Return whether its gaps count exactly what it missed between its first messages and its answer."""
        got: dict[StreamName, set[int]] = {}
        for each in watcher.reader.messages:
            got.setdefault((each.publisher, each.topic), set()).add(int(each.payload))
        holes = sum(
            len(set(range(min(indices), (watcher.owed_after or {}).get(stream, 0) + 1)) - indices)
            for stream, indices in got.items()
        )
        gaps = watcher.reader.gaps
        return not gaps or (all(each.count for each in gaps) and watcher.reader.missed == holes)

    def _missing(self, watcher: Watcher) -> list[MessageName]:
        got = {(each.publisher, each.topic, int(each.payload)) for each in watcher.reader.messages}
        return [
            (*stream, index)
            for stream, count in self.scene.workload.published.items()
            for index in range((watcher.owed_after or {}).get(stream, 0) + 1, count + 1)
            if watcher.wants(stream[1], index) and (*stream, index) not in got
        ]

    def _untold(self, watcher: Watcher) -> list[MessageName]:
        """Return the missing messages that no gap stands for. A gap with a count stands for only so many."""
        untold = [each for each in self._missing(watcher) if each not in self.scene.workload.failed]
        for told in sorted(
            watcher.told, key=lambda each: (each.gap.count is not None, not each.gap.publisher)
        ):
            excused = set(list(filter(told.can_stand_for, untold))[: told.gap.count])
            untold = [each for each in untold if each not in excused]
        return untold

    def _is_accounted_for(self, watcher: Watcher) -> bool:
        return watcher.owed_after is not None and not self._untold(watcher)
