"""A client collects the network's errors here, to tell its user why no broker answers."""

from collections.abc import Sequence

from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.node import Address, Logger, SendError, format_address, format_host
from pubsub_udp.transport.send_errors import SendErrors


class Reachability:
    def __init__(
        self, brokers: Destination, log: Logger | None, no_answer: str = "it does not answer"
    ) -> None:
        """`no_answer` is the reason to give when the network has reported no error."""
        self.brokers = brokers
        self.port_closed = False  # ICMP has said that nothing listens at the broker's address.
        self.has_been_answered = False
        self.send_errors = SendErrors()
        self._log = log
        self._no_answer = no_answer

    def on_send_failed(self, error: SendError, now: float) -> None:
        """Record the error and log it. Before the first answer, the time-out's exception reports it."""
        if self.send_errors.note(error, now) and self.has_been_answered and self._log:
            self._log.warning("cannot send to %s (%s); %s", format_address(error.remote), *error.problem)

    def why_silent(self, addresses: Sequence[Address]) -> str:
        """Return why these addresses do not answer, and which lookups have failed."""
        errors = self.send_errors.of(addresses)
        reasons = [
            each.problem.reason + (f" for {format_address(each.remote)}" if len(addresses) > 1 else "")
            for each in errors
        ]
        if len(errors) < len(addresses):
            silence = "nothing listens there" if self.port_closed else self._no_answer
            reasons.append(("elsewhere, " if errors else "") + silence)
        return "; ".join(reasons + [each.reason for each in self.brokers.lookup_problems])

    def advice(self, addresses: Sequence[Address]) -> str:
        """Return what the user can do about each reason that `why_silent` gives."""
        errors = self.send_errors.of(addresses)
        cures = [each.problem.cure for each in errors]
        if len(errors) < len(addresses):
            cures.append(self._cure_for_silence())
        cures += [each.cure for each in self.brokers.lookup_problems if each.cure]
        return "; or ".join(dict.fromkeys(cures))

    def _cure_for_silence(self) -> str:
        if self.has_been_answered and not self.port_closed:
            return "it answered earlier, so check the link and the broker, or allow a longer time-out"
        cure = "start one with `pubsub-udp broker`, or check the address"
        if (local := self.brokers.bound_to) is None or self.port_closed:
            return cure
        # Linux refuses to send from IPv4's loopback to another host, but from IPv6's it sends in vain.
        if local[0] == "::1" and all(each[0] != "::1" for each in self.brokers.addresses):
            return "no other machine can answer to ::1; --bind an address that it can reach, or none"
        return f"{cure}, and that its host has a route back to --bind {format_host(local)}"
