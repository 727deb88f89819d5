"""Keeps a dialer's connection alive: decides when to send a heartbeat, and when to give the broker up.

Any datagram stands in for a heartbeat, so one is sent only when either direction has been quiet for a
keep-alive. While the caller waits for a confirmation or a reply, a long keep-alive is shortened: the answers
show that waiting still makes sense, and keep a NAT open for what is to come.
"""

from collections.abc import Callable
from typing import Final

from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.liveness import OVERDUE
from pubsub_udp.transport.nat import INTERVALS, MISSED_AT_LEAST, PROBE_SHARE, NatTimeout
from pubsub_udp.transport.node import NEVER, Transmit
from pubsub_udp.wire.control import encode_idle_probe
from pubsub_udp.wire.handshake import Capability
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind

RESET_TIMEOUT: Final = 0.25
# A heartbeat after data waits this many keep-alives, so that one message a keep-alive needs no heartbeat.
LEEWAY: Final = 1.05
LONGEST_INTERVAL_WHILE_WAITING: Final = 3.0


class Heartbeats:
    def __init__(
        self,
        connection: Connection,
        nat: NatTimeout,
        is_listening: Callable[[], bool],
        is_waiting: Callable[[], bool],
        now: float,
    ) -> None:
        self.connection = connection
        self.awaiting_answer_since = NEVER  # when the first datagram left that has had no answer of any kind
        self.has_unverified_reset = False  # a RESET has come that anybody could have sent
        self._nat = nat if connection.parameters.is_metered else None
        self._is_listening = is_listening
        self._is_waiting = is_waiting
        self._interval = connection.keepalive
        self._probe_after = 0.0  # what the broker has been asked for
        self._sent_at = self._heard_at = now
        self._was_heartbeat = True
        self._silence = 0.0  # that went before the datagram which is waiting for its answer

    def deadline(self) -> float:
        if self.awaiting_answer_since == NEVER:
            return self._heartbeat_at()
        give_up_at = self.give_up_at()
        return min(give_up_at, self._burst_probe_at(give_up_at))

    def give_up_at(self) -> float:
        """Return when to give the broker up.

        The time counts from our first unanswered datagram, so that a suspended process does not blame the
        broker.
        """
        if self.awaiting_answer_since == NEVER:
            return NEVER
        connection = self.connection
        there, back = connection.recovery.loss, connection.received.loss
        has_lost = there.has_lost or back.has_lost
        timeout = connection.liveness.silence_timeout(
            1 - (1 - there.chance_after_loss) * (1 - back.chance_after_loss) if has_lost else 0.0
        )
        if self.has_unverified_reset:
            timeout = min(timeout, RESET_TIMEOUT)
        return self.awaiting_answer_since + max(timeout, 4 * connection.rtt.probe_timeout)

    def poll(self, now: float) -> list[Transmit]:
        connection = self.connection
        if self._nat and not connection.closing:
            self._follow_nat(self._nat, now)
        if self.awaiting_answer_since < now and now >= self._burst_probe_at(give_up_at := self.give_up_at()):
            connection.liveness.on_burst_probe(self.awaiting_answer_since, give_up_at, now)
            connection.ping()
        transmits, is_heartbeat = connection.poll(now), False
        if not transmits and now >= self._heartbeat_at():
            connection.ping()
            transmits, is_heartbeat = connection.poll(now), True
        if transmits:
            if self.awaiting_answer_since == NEVER and connection.recovery.last_sent_at == now:
                self.awaiting_answer_since, self._was_heartbeat = now, is_heartbeat
                self._silence = now - max(self._sent_at, self._heard_at)
            self._sent_at = now
        return transmits

    def on_heard(self, missed: int, now: float) -> None:
        """Note a new datagram from the broker. `missed` is how many just before it have not come."""
        if (
            self._nat
            and self.awaiting_answer_since == NEVER
            and now - max(self._sent_at, self._heard_at) > INTERVALS[-1]
        ):
            self._nat.on_reached()
        elif missed >= MISSED_AT_LEAST:
            self._note_forgotten(False, now)
        self.awaiting_answer_since, self.has_unverified_reset, self._heard_at = NEVER, False, now

    def on_challenged(self, now: float) -> None:
        self._note_forgotten(True, now)

    def _note_forgotten(self, is_certain: bool, now: float) -> None:
        """Report that the NAT may have dropped our mapping, but only if the broker answered promptly.

        After an outage, datagrams are missing whatever the NAT does.
        """
        is_prompt = (
            0 <= now - self.awaiting_answer_since < 3 * self.connection.rtt.probe_timeout + RESET_TIMEOUT
        )
        if self._nat and is_prompt and self._is_listening():
            self._nat.on_forgotten(self._silence, is_certain, now)
        self._silence = 0.0

    def _follow_nat(self, nat: NatTimeout, now: float) -> None:
        connection, is_listening = self.connection, self._is_listening()
        self._interval = nat.interval(connection.keepalive, now) if is_listening else connection.keepalive
        probe_after = PROBE_SHARE * self._interval if is_listening and self._interval > INTERVALS[-1] else 0.0
        if probe_after != self._probe_after and connection.parameters.capabilities & Capability.IDLE_PROBE:
            self._probe_after = probe_after
            connection.outbound.notify(Kind.IDLE_PROBE, CONTROL_CHANNEL, encode_idle_probe(probe_after))

    def _heartbeat_at(self) -> float:
        connection = self.connection
        if self.awaiting_answer_since < NEVER or connection.closing or connection.outbound.has_work:
            return NEVER
        interval = self._interval * (1 if self._was_heartbeat else LEEWAY)
        if interval > LONGEST_INTERVAL_WHILE_WAITING and self._is_waiting():
            interval = LONGEST_INTERVAL_WHILE_WAITING
        return min(self._sent_at, self._heard_at) + interval

    def _burst_probe_at(self, give_up_at: float) -> float:
        connection = self.connection
        if connection.closing:
            return NEVER
        overdue_at = (
            self.awaiting_answer_since + connection.rtt.smoothed + (OVERDUE - 1) * connection.keepalive
        )
        return connection.liveness.burst_probe_at(self.awaiting_answer_since, overdue_at, give_up_at)
