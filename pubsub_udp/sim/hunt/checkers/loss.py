"""No message is lost without a gap, and no gap is reported without a cause."""

from typing import Final

from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.hunt.workload import MessageName, StreamName, TrackedSubscription

PATIENCE: Final = 15.0
STEP: Final = 0.25
RECOVERY: Final = 3.0  # seconds that an outage can seem to last longer, on a lossy link
METERED_BACKOFF: Final = 1.5  # A metered client notices the end of an outage later.


def may_lose(context: TrialContext, is_spared: bool = False) -> bool:
    """Return whether the faults were beyond what the brokers promise to survive.

    `is_spared` says that no crash can cost the subscription in question anything.
    """
    plan, _, _, injector = context
    has_joined = len(injector.brokers) > len(plan.brokers)
    horizon = plan.horizons.replay_time if plan.is_routed and has_joined else plan.horizons.grace
    return (
        plan.has_small_queues
        or injector.has_corrupted
        or (injector.has_crashed and not (plan.survives_crashes or is_spared))
        or (injector.duration + RECOVERY) * (METERED_BACKOFF if plan.has_metered_clients else 1) > horizon
    )


def _may_lose_for(context: TrialContext, tracked: TrackedSubscription) -> bool:
    """Demand more of a routed network whose brokers keep backlogs, if all of them have met."""
    plan, _, workload, injector = context
    if not plan.keeps_backlogs or len(injector.brokers) > len(plan.brokers):
        return may_lose(context)
    # A durable subscription that is made during a fault may stay unknown to a distant broker for too long.
    if tracked.is_durable and tracked.expected_after == {}:
        return injector.has_corrupted or bool(workload.failed)
    has_lost_its_broker = any(gap.reason == "broker restarted" for gap in tracked.reader.gaps)
    return may_lose(context, is_spared=not has_lost_its_broker)


class Loss(Checker):
    promise = "no silent loss"

    def after(self) -> None:
        plan, overlay, workload, injector = self.context
        workload.collect_failures()
        for message, age in workload.failed.items():
            self.require(age > plan.horizons.resend_horizon, f"{message} failed after only {age:.1f} s")
        end = overlay.now + PATIENCE
        while overlay.now < end and not all(map(self._is_accounted_for, workload.tracked_subscriptions)):
            overlay.run_for(STEP)
        for tracked in workload.tracked_subscriptions:
            self.require(tracked.expected_after is not None, f"{tracked.title} was never answered")
            missing, reported = self._missing(tracked), f"and was told {tracked.reader.gaps}"
            unreported = self._unreported(tracked)
            self.require(not unreported, f"{tracked.title} lacks {unreported}, {reported}")
            violation = f"{tracked.title} lacks {missing}, {reported}"
            # A plain subscription is answered on a failing disk, and then a restart may forget it.
            is_forgotten = injector.has_lost_writes and not tracked.is_durable and not missing
            self.require(
                _may_lose_for(self.context, tracked) or is_forgotten or self._has_only_early_holes(tracked),
                violation,
            )
            for gap in tracked.reader.gaps:
                self.require(gap.reason != "store damaged" or injector.has_corrupted, violation)
                # No trial comes near the limits of retention, whatever its wall clocks do.
                self.require(
                    gap.reason != "retention" or not tracked.is_durable or injector.has_corrupted, violation
                )
            if not tracked.expected_after:  # It has been there from the start.
                self.require(tracked.reader.missed <= len(missing), violation)

    def _has_only_early_holes(self, tracked: TrackedSubscription) -> bool:
        """Return whether its gaps count exactly what it missed between its first messages and its answer."""
        got: dict[StreamName, set[int]] = {}
        for each in tracked.reader.messages:
            got.setdefault((each.publisher, each.topic), set()).add(int(each.payload))
        holes = sum(
            len(set(range(min(indices), (tracked.expected_after or {}).get(stream, 0) + 1)) - indices)
            for stream, indices in got.items()
        )
        gaps = tracked.reader.gaps
        return not gaps or (all(each.count for each in gaps) and tracked.reader.missed == holes)

    def _missing(self, tracked: TrackedSubscription) -> list[MessageName]:
        got = {(each.publisher, each.topic, int(each.payload)) for each in tracked.reader.messages}
        return [
            (*stream, index)
            for stream, count in self.context.workload.published.items()
            for index in range((tracked.expected_after or {}).get(stream, 0) + 1, count + 1)
            if tracked.wants(stream[1], index) and (*stream, index) not in got
        ]

    def _unreported(self, tracked: TrackedSubscription) -> list[MessageName]:
        """Return the missing messages that no gap stands for. A gap with a count stands for only so many."""
        unreported = [each for each in self._missing(tracked) if each not in self.context.workload.failed]
        for reported in sorted(
            tracked.reported, key=lambda each: (each.gap.count is not None, not each.gap.publisher)
        ):
            excused = set(list(filter(reported.covers, unreported))[: reported.gap.count])
            unreported = [each for each in unreported if each not in excused]
        return unreported

    def _is_accounted_for(self, tracked: TrackedSubscription) -> bool:
        return tracked.expected_after is not None and not self._unreported(tracked)
