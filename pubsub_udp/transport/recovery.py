"""Decides when datagrams may leave, and what becomes of them. It follows RFC 9002.

Each datagram that wants an ACK stays in `SentPackets` until it is acknowledged or declared lost. An ACK gives
a round-trip sample, grows the congestion window and frees the records that it covers. The `LossDetector` then
finds older datagrams that are lost, and their frames go back to `Outbound`, to be sent under new numbers. If
no ACK comes at all, the probe timeout (PTO) resends the oldest frames or a heartbeat, and backs off
exponentially. A PTO alone declares nothing lost.

While anything is in flight, either the loss timer or the probe timer is set, so the connection never stalls.
A round-trip sample that spans a pause of either process is ignored, since it would inflate every time-out.
"""

from collections import deque
from typing import Final

from pubsub_udp.transport import numbering
from pubsub_udp.transport.congestion import CongestionWindow, Pacer
from pubsub_udp.transport.delayed_acks import ack_delay
from pubsub_udp.transport.loss import LossDetector
from pubsub_udp.transport.loss_rate import LossRate
from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.path_size import PathSize
from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.transport.sent_packets import SentPacket, SentPackets
from pubsub_udp.wire.ack import Ack
from pubsub_udp.wire.header import CONTROL_CHANNEL, MAX_DATAGRAM, Kind

LONGEST_PROBE_WAIT: Final = 1.0
LONGEST_METERED_PROBE_WAIT: Final = 30.0
METERED_ACK_DELAY: Final = 0.1  # for which a broker may hold an ACK, to piggyback the confirmation on it
REMEMBERED_ACKS: Final = 256
REMEMBERED_SIZE_PROBES: Final = 16
PAUSE: Final = 0.05
SCHEDULING: Final = 0.01
PROBE_DATAGRAMS: Final = 2
PROBES_OF_AN_OUTAGE: Final = 3


class Recovery:
    def __init__(
        self,
        outbound: Outbound,
        path: PathSize,
        rtt: RttEstimator,
        peer_window: int,
        weight: float,
        now: float,
        is_metered: bool = False,
    ) -> None:
        self.next_number = numbering.FIRST_NUMBER
        self.last_sent_at = -NEVER  # of a datagram that wants an ACK
        self.lost = 0
        self.loss = LossRate(numbering.FIRST_NUMBER)
        self.window = CongestionWindow(rtt, peer_window * MAX_DATAGRAM, weight)
        self._outbound = outbound
        self._path = path
        self._rtt = rtt
        self._peer_window = peer_window
        self._sent_packets = SentPackets()
        self._loss_detector = LossDetector(self._sent_packets, rtt)
        self._pacer = Pacer(now)
        self._awaiting_ack_since = NEVER  # when the first datagram left that wants an ACK and has had none
        self._pto_count = 0
        self._earlier_probes = range(0)  # the numbers from the first unanswered probe up to the latest
        self._probe_allowance = 0
        self._ignore_samples_before = now
        self._saw_outlier = False
        self._longest_probe_wait = LONGEST_METERED_PROBE_WAIT if is_metered else LONGEST_PROBE_WAIT
        self._ack_delay = METERED_ACK_DELAY if is_metered else 0.0
        self._late_ack: int | None = None  # the number of the last datagram whose ACK may be held
        self._missing = 0  # as the latest ACK has told
        self._acks_sent: deque[tuple[int, float]] = deque(maxlen=REMEMBERED_ACKS)  # their numbers and times
        self._size_probes: deque[int] = deque(maxlen=REMEMBERED_SIZE_PROBES)  # their numbers

    def allowance(self, now: float) -> int:
        """Return how many datagrams may leave now."""
        probes, self._probe_allowance = self._probe_allowance, 0
        paced = int(self._pacer.available(self.window.pacing_rate, self.window.burst, now) // self._path.size)
        return max(probes, min(self._room(), paced))

    def _room(self) -> int:
        congestion_room = -int((self._sent_packets.bytes_in_flight - self.window.size) // self._path.size)
        return min(congestion_room, self._peer_window - self._sent_packets.datagrams_in_flight)

    def on_sent(self, sent: SentPacket) -> None:
        self._sent_packets.add(sent)
        self._pacer.spend(sent.size)
        self.last_sent_at = sent.sent_at
        if self._awaiting_ack_since == NEVER:
            self._awaiting_ack_since = sent.sent_at

    def unanswered_since(self, unreported_limit: int) -> float:
        """Return since when the peer has owed an ACK. It owes one for ACKs only beyond its limit."""
        position, acks = unreported_limit + 1, self._acks_sent
        return min(self._awaiting_ack_since, acks[position][1] if position < len(acks) else NEVER)

    def on_ack_sent(self, now: float) -> None:
        """Give the next number to a datagram that wants no ACK."""
        self._acks_sent.append((self.next_number, now))
        self.next_number += 1

    def expect_late_ack(self) -> None:
        """Note that the next datagram lets the peer hold its ACK."""
        self._late_ack = self.next_number

    def expect_size_probe(self) -> None:
        """Note that the next datagram may be too large for the path, so its loss says nothing else."""
        self._size_probes.append(self.next_number)

    def allow_probe(self) -> None:
        self._probe_allowance = max(1, self._probe_allowance)

    def on_ack(self, ack: Ack, now: float) -> float | None:
        """Process an ACK. Return when its largest number was sent, unless that was reported before."""
        self._notice_own_pause(now)
        largest, sent_at = ack.largest, None
        if largest - ack.received != self._missing:
            self._measure_loss(ack)
        self.loss.largest = max(self.loss.largest, largest)
        while self._acks_sent and self._acks_sent[0][0] <= largest:
            number, time = self._acks_sent.popleft()
            sent_at = time if number == largest else None
        for _ in range(self._loss_detector.on_ack(ack, now)):
            self.window.on_spurious_loss()
        acked = self._sent_packets.take_acked(ack.ranges)
        for sent in acked:
            self.window.delivery.acked += sent.size
        if acked and acked[-1].first + acked[-1].count > largest:
            sent_at = acked[-1].sent_at
            self._sample_rtt(acked, ack, now)
        for sent in acked:
            self.window.on_acked(sent.first, sent.count, sent.size)
            self._path.on_acked(sent.largest_datagram)
            self._outbound.on_acked(sent.frames, now)
        lost_before = self.lost
        self._detect_losses(now)
        if acked:
            if self._was_an_outage(acked, self.lost - lost_before):
                self.window.on_outage(self.next_number)
            self._pto_count = 0
            self._awaiting_ack_since = now if self._sent_packets.datagrams_in_flight else NEVER
        return sent_at

    def _measure_loss(self, ack: Ack) -> None:
        """Update the loss rate. The ranges show runs of losses, and the total shows late arrivals."""
        known, below, expected = self.loss.largest, ack.floor, self._missing
        if ack.largest < known:
            return
        for start, end in ack.ranges:
            if (count := start - max(below, known + 1)) > 0:
                if lost := count - sum(start - count <= each < start for each in self._size_probes):
                    self.loss.on_gap(lost, start)
                expected += count
            below = end
        self._missing = ack.largest - ack.received
        if expected > self._missing:
            self.loss.on_spurious_loss(expected - self._missing)

    def _was_an_outage(self, acked: list[SentPacket], lost: int) -> bool:
        """Return whether the path was down. A peer that only paused acknowledges the earlier probes too."""
        return (
            self._pto_count >= PROBES_OF_AN_OUTAGE
            and lost >= PROBES_OF_AN_OUTAGE
            and not any(sent.first in self._earlier_probes for sent in acked)
        )

    def _notice_own_pause(self, now: float) -> None:
        if (
            now > min(self._loss_detector.deadline, self._probe_deadline()) + PAUSE
        ):  # or that timer would have run
            self._ignore_samples_before = now

    def _sample_rtt(self, acked: list[SentPacket], ack: Ack, now: float) -> None:
        """Take a round-trip sample, unless it spans a pause, which would make the next loss cost as long."""
        sent_at, too_long = acked[-1].sent_at, 2 * self._rtt.probe_timeout + PAUSE
        held = ack.held_us / 1e6
        if self._late_ack is not None and acked[-1].first <= self._late_ack:  # we have asked it to wait
            sent_at, held = sent_at + held, 0.0
        # One ACK for datagrams that left so far apart shows that they waited in the peer's socket.
        if acked[-1].sent_at - acked[0].sent_at > too_long:
            self._ignore_samples_before = now
        if sent_at < self._ignore_samples_before or now < sent_at:  # the latter is a misdated arrival
            return
        is_outlier = now - sent_at > too_long
        # Skip one outlier. If the path really is that slow, the next round shows it too.
        if is_outlier and not self._saw_outlier:
            self._ignore_samples_before = now
        else:
            on_the_path = self._rtt.update(now - sent_at, held)
            self.window.delivery.on_rtt_sample(now - sent_at, on_the_path - self._rtt.minimum, now)
            # A long wait in the peer's socket is a queue too, and a short one is only its scheduler.
            self.window.on_rtt_sample(
                max(on_the_path, now - sent_at - SCHEDULING), ack.largest, self.next_number
            )
        self._saw_outlier = is_outlier and not self._saw_outlier

    def probe_soon(self) -> None:
        """Shorten the wait between probes, because the path has changed or come back."""
        self._pto_count = min(self._pto_count, PROBES_OF_AN_OUTAGE)

    def run_timer(self, now: float) -> None:
        if not self._sent_packets.datagrams_in_flight:
            return
        self._notice_own_pause(now)
        if now >= self._loss_detector.deadline:
            self._detect_losses(now)
        elif now >= self._probe_deadline():
            self._probe(now)

    def deadline(self) -> float:
        in_flight = self._sent_packets.datagrams_in_flight
        deadline = min(self._loss_detector.deadline, self._probe_deadline()) if in_flight else NEVER
        if self._outbound.has_work and self._room() > 0:
            return min(deadline, self._pacer.time_for(self._path.size, self.window.pacing_rate))
        return deadline

    def _probe_deadline(self) -> float:
        if not self._sent_packets.datagrams_in_flight or self._loss_detector.deadline < NEVER:
            return NEVER
        timeout = self._rtt.probe_timeout + self._ack_delay
        if self._late_ack == self.next_number - 1:
            timeout += ack_delay(self._rtt)
        backed_off = timeout * (1 << min(self._pto_count, 20))
        return self.last_sent_at + min(backed_off, max(timeout, self._longest_probe_wait))

    def _probe(self, now: float) -> None:
        first = self._earlier_probes.start if self._pto_count else self.next_number
        self._earlier_probes = range(first, self.next_number)
        self._pto_count += 1
        self._probe_allowance = PROBE_DATAGRAMS
        if sent := self._sent_packets.take_frames_for_probe():
            self._path.on_lost(sent.largest_datagram, self.next_number, self.next_number, now)
            self._outbound.resend(sent.frames)
        if not self._outbound.has_resends:
            self._outbound.notify(Kind.HEARTBEAT, CONTROL_CHANNEL, b"")

    def _detect_losses(self, now: float) -> None:
        for sent in self._loss_detector.take_lost(now):
            self.lost += sent.count
            if sent.first not in self._size_probes:
                self.window.on_lost(sent.first, sent.count, self.next_number)
            self._path.on_lost(sent.largest_datagram, sent.first, self.next_number, now)
            self._outbound.resend(sent.frames)
