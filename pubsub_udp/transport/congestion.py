"""Decides how much may be in flight, and how fast it leaves.

The window follows slow start and then additive increase and multiplicative decrease, and a token bucket paces
it out. Unlike NewReno, it tells random loss from congestion. A loss reduces the window only when the round
trip shows a queue on the path, or when there is too much loss for it to be chance (`loss_history.py`).

Two signals reduce the window without a loss. On a slow link a deep queue would delay every other topic by
many seconds, so a long queue caps the window. And a full queue that suddenly shrinks shows that another flow
has had a loss, so this one backs off too.

The window grows only for datagrams that left while it was the limit. Losses reduce it at most once a round
trip, since those of datagrams sent before the last reduction are ignored.
"""

import math
from typing import Final

from pubsub_udp.transport.delivery_rate import DeliveryRate
from pubsub_udp.transport.loss_history import LossHistory
from pubsub_udp.transport.rtt import TIMER_GRANULARITY, RttEstimator
from pubsub_udp.wire.header import MAX_DATAGRAM

INITIAL_WINDOW: Final = 10 * MAX_DATAGRAM
MIN_WINDOW: Final = 4 * MAX_DATAGRAM
# The window grows by this many datagrams a round trip. The most urgent connection still leaves room for other
# flows, and the least urgent still fills an idle link.
MIN_GAIN: Final = 1 / 8
MAX_GAIN: Final = 2.0
GAIN_IN_A_QUEUE: Final = 0.6  # a cut that is milder than TCP's needs slower growth, to share evenly with it
LOSS_REDUCTION_FACTOR: Final = 0.7
GENTLEST_REDUCTION_FACTOR: Final = 0.9
NEARLY_FULL: Final = 0.8  # of a full queue's delay
ROUNDS_TO_DRAIN: Final = 3  # until then, a shrinking queue is our own cut's doing
MIN_QUEUE_DELAY: Final = 0.002
MIN_FULL_QUEUE: Final = 0.008  # the changes of a shorter one are no more than jitter
ROUNDS_TO_ACCEPT_A_LONGER_PATH: Final = 4
LONG_QUEUE: Final = 0.3  # seconds
TRIAL_BURST: Final = 3 * MAX_DATAGRAM // 2  # one full datagram, or a small one with its repair
THIN_WINDOW: Final = 2 * MAX_DATAGRAM  # the least, where even MIN_WINDOW makes a long queue


def _gain_of(share: float, weight: float) -> float:
    return min(max(share * weight**2, MIN_GAIN), MAX_GAIN)


class CongestionWindow:
    def __init__(self, rtt: RttEstimator, ceiling: int, weight: float) -> None:
        self.size = float(INITIAL_WINDOW)
        # Flows share a bottleneck in proportion to the square roots of their gains.
        self._gain, self._gain_in_a_queue = _gain_of(1.0, weight), _gain_of(GAIN_IN_A_QUEUE, weight)
        self._rtt = rtt
        self._ceiling = max(ceiling, INITIAL_WINDOW)
        self._slow_start_threshold = math.inf
        self._history = LossHistory()
        self.delivery = DeliveryRate()
        self._window_limited_before = (
            0  # datagrams numbered below this were sent while the window was the limit
        )
        self._recovery_start = 0
        self._full_round_trip = math.inf  # the longest since a loss last cut the window
        self._round_ends_at = 0
        self._round_minimum = math.inf
        self._queue_seen = False
        self._last_minimum = 0.0
        self._rounds_since_cut = 0
        self._queued_rounds_at_minimum = 0

    @property
    def pacing_rate(self) -> float:
        """Return bytes a second. It exceeds a window a round trip, so pacing never idles the window."""
        gain = 2 if self.size < self._slow_start_threshold else 1.25
        return gain * self.size / max(self._rtt.smoothed, 1e-6)

    @property
    def burst(self) -> int:
        """Return how many bytes may leave at once. In a loss trial, a burst must not cause loss."""
        return TRIAL_BURST if self._history.is_on_trial else INITIAL_WINDOW

    def on_window_limited(self, next_number: int) -> None:
        """Note that the window, and not the application, is what limits sending."""
        self._window_limited_before = next_number

    def on_acked(self, number: int, count: int, size: int) -> None:
        self._history.on_acked(number, count)
        if self._recovery_start <= number < self._window_limited_before:
            gain = self._gain_in_a_queue if self._queue_seen else self._gain
            growth = (
                size if self.size < self._slow_start_threshold else gain * MAX_DATAGRAM * size / self.size
            )
            self.size = min(self.size + growth, self._ceiling)

    def on_rtt_sample(self, sample: float, number: int, next_number: int) -> None:
        self._round_minimum = min(self._round_minimum, sample)
        path = self._rtt.minimum
        if sample > path + LONG_QUEUE:
            # Use the best rate so far and not the present one, or another flow's queue would starve us.
            self.size = min(self.size, max(self.delivery.peak * (path + LONG_QUEUE), THIN_WINDOW))
        if number < self._round_ends_at:
            return
        self._queue_seen = self._round_minimum > path + max(path / 8, MIN_QUEUE_DELAY)
        if not self._queue_seen:  # a smaller window was only for a long queue, and leaves repair no room
            self.size = max(self.size, MIN_WINDOW)
        if self._history.end_trial():
            self._slow_start_threshold = math.inf
        if self._has_another_backed_off() and self._recovery_start <= number < self._window_limited_before:
            self._cut_the_queue(next_number)
            return
        self._last_minimum = self._round_minimum
        self._full_round_trip = max(self._full_round_trip, self._round_minimum)
        self._rounds_since_cut += 1
        # A delay that stays while we send next to nothing is not our queue: the route has changed.
        is_full = self.delivery.latest > self.delivery.peak / 2
        is_thin = is_full and self._round_minimum > path + LONG_QUEUE / 2
        idling = self._queue_seen and self.size < 2 * MIN_WINDOW and not is_thin
        self._queued_rounds_at_minimum = self._queued_rounds_at_minimum + 1 if idling else 0
        if self._queued_rounds_at_minimum >= ROUNDS_TO_ACCEPT_A_LONGER_PATH:
            self._rtt.minimum, self._full_round_trip = self._round_minimum, math.inf
        self._start_round(next_number)

    def _has_another_backed_off(self) -> bool:
        """Return whether a full queue has just shrunk, which shows that another flow has had a loss.

        A full queue drops from TCP's bursts and spares a paced flow, which would then crowd TCP out.
        """
        full = max(NEARLY_FULL * (self._full_round_trip - self._rtt.minimum), MIN_FULL_QUEUE)
        was_full = self._last_minimum - self._rtt.minimum > full
        has_fallen = self._round_minimum < self._last_minimum - MIN_QUEUE_DELAY
        return (
            was_full and has_fallen and self._rounds_since_cut >= ROUNDS_TO_DRAIN and not self._history.bits
        )

    def _start_round(self, next_number: int) -> None:
        self._round_ends_at = next_number
        self._round_minimum = math.inf

    def on_lost(self, number: int, count: int, next_number: int) -> None:
        self._history.on_lost(number, count)
        is_heavy, before = self._history.is_heavy, self.size
        if number < self._recovery_start or not (self._queue_seen or is_heavy):
            return
        self._full_round_trip = self._last_minimum
        # On a lossy link, a loss beside a queue may still be chance.
        if not is_heavy and self._history.bits.bit_count() > count + 1:
            self._cut_the_queue(next_number)
        else:
            self._cut(LOSS_REDUCTION_FACTOR, next_number)
        if is_heavy:
            self._history.on_heavy_cut(before, self.size, next_number)

    def _cut_the_queue(self, next_number: int) -> None:
        """Cut by only about the queue's share. The signal may be false, and more would idle the link."""
        unqueued_share = self._rtt.minimum / max(self._last_minimum, self._rtt.minimum, 1e-6)
        self._cut(min(max(unqueued_share, LOSS_REDUCTION_FACTOR), GENTLEST_REDUCTION_FACTOR), next_number)

    def _cut(self, share: float, next_number: int) -> None:
        self.size = self._slow_start_threshold = max(self.size * share, min(self.size, MIN_WINDOW))
        self._recovery_start, self._rounds_since_cut = next_number, 0
        self._start_round(next_number)  # so that the next cut is judged by what this one has left

    def on_spurious_loss(self) -> None:
        """Take back the loss of a datagram that was only late."""
        self._history.on_spurious_loss()

    def on_outage(self, next_number: int) -> None:
        """Return to slow start, because the path's capacity must be learnt again after an outage."""
        self._slow_start_threshold = max(self.size * LOSS_REDUCTION_FACTOR, INITIAL_WINDOW)
        self.size = min(self.size, MIN_WINDOW)
        self._history.bits, self._full_round_trip = 0, math.inf
        self._recovery_start = next_number


class Pacer:
    """Paces with a token bucket, which is deep enough that coarse timers do not lower the rate."""

    __slots__ = ("_filled_at", "_tokens")

    def __init__(self, now: float) -> None:
        self._tokens = float(INITIAL_WINDOW)
        self._filled_at = now

    def available(self, rate: float, burst: int, now: float) -> float:
        depth = max(burst, rate * 2.5 * TIMER_GRANULARITY)
        self._tokens = min(depth, self._tokens + (now - self._filled_at) * rate)
        self._filled_at = now
        return self._tokens

    def spend(self, size: int) -> None:
        self._tokens -= size

    def time_for(self, size: int, rate: float) -> float:
        # The extra microsecond keeps rounding from leaving the bucket just short at that time.
        return self._filled_at + max(0.0, size - self._tokens) / rate + 1e-6
