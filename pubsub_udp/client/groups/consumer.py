"""Tells the broker which of a member's messages are taken, acknowledged or rejected, and how many it wants.

All that has gathered goes in one request. That a message is taken can wait a little, since its
acknowledgement usually follows and makes the report needless. With `ack="auto"` a message is acknowledged
when the application asks for the next, as in any durable subscription.
"""

from collections.abc import Iterable
from typing import Final

from pubsub_udp.client.groups.dead_letters import DeadLetters
from pubsub_udp.client.groups.inbox import GroupInbox
from pubsub_udp.client.groups.prefetch import Prefetch
from pubsub_udp.client.message import Message
from pubsub_udp.client.requests import Members, PendingRequest, Requests
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Join, MessageRange, MessageState, Outcome, Settlement

REQUESTS_AT_ONCE: Final = 8
RANGES_AT_ONCE: Final = 10_000
LONGEST_DELAY: Final = 1.0  # of a report that messages are taken; at most a twentieth of the time-out
LONGEST_RANGE: Final = 0xFFFF


class GroupConsumer:
    def __init__(
        self,
        join: Join,
        is_manual: bool,
        inbox: GroupInbox,
        requests: Requests,
        dead_letters: DeadLetters | None,
    ) -> None:
        self.inbox = inbox
        self.send_at = NEVER
        self._delay = min(LONGEST_DELAY, join.ack_timeout_ms / 20_000)
        self._number = join.subscribe.subscription
        self._is_manual = is_manual
        self._requests = requests
        self._dead_letters = dead_letters
        self._prefetch = Prefetch(join.max_unacked)
        self._in_flight: list[PendingRequest] = []
        self._in_progress: list[MessageRange] = []  # taken since the application last asked for a message
        self._unsent: list[MessageRange] = []
        self._sent_prefetch = 1
        self._asked_at = 0.0
        self._is_leaving = False
        inbox.on_dead = dead_letters.add if dead_letters else None

    @property
    def request(self) -> PendingRequest | None:
        """Return the last request that is not answered yet."""
        return self._in_flight[-1] if self._in_flight else None

    def on_joined(self) -> None:
        """Note that the broker may be a new one, which sends one message at a time until it is told more."""
        self._sent_prefetch = min(self._sent_prefetch, 1)

    def on_taken(self, message: Message) -> None:
        """Do nothing, since the inbox notes what is taken, a range at a time."""

    def on_done(self, now: float) -> None:
        """Note that the application asks for another message."""
        self._collect()
        if done := self._in_progress:
            began = max(self._asked_at, self.inbox.advanced_at)
            self._prefetch.note_work(sum(each.messages for each in done), now - began)
            if not self._is_manual:
                self._unsent += [each._replace(state=MessageState.ACKNOWLEDGED) for each in done]
            self._in_progress = []
        self._asked_at = now

    def leave(self, now: float) -> None:
        """Send all that is left, and ask for no more."""
        self._is_leaving = True
        self.poll(now)

    def poll(self, now: float) -> None:
        """Send what has gathered. Raise `Unconfirmed` if a message could not go to the dead-letter topic."""
        self._collect()
        if self._dead_letters and not self._is_leaving:
            self._unsent += self._dead_letters.poll(now)
        prefetch = self._wanted()
        if self._unsent and self.send_at == NEVER:
            self.send_at = now + self._delay
        if len(self._in_flight) >= REQUESTS_AT_ONCE and not self._is_leaving:
            self.send_at = NEVER  # An answer brings the next poll.
        elif now >= self.send_at or self._is_urgent(prefetch):
            ranges, self._unsent, self._sent_prefetch, self.send_at = (
                _merged(self._unsent),
                [],
                prefetch,
                NEVER,
            )
            for start in range(0, len(ranges) or 1, RANGES_AT_ONCE):
                self._send(Settlement(0, self._number, prefetch, ranges[start : start + RANGES_AT_ONCE]), now)

    def _is_urgent(self, prefetch: int) -> bool:
        """Return whether a message is settled, or the broker would otherwise send too many or too few."""
        sent = self._sent_prefetch
        if prefetch >= max(1, 2 * sent) or prefetch == 0 < sent:
            return True
        if any(each.state != MessageState.TAKEN for each in self._unsent):
            return True
        return bool(self._unsent) and (
            self._is_leaving or 2 * sum(each.messages for each in self._unsent) >= sent
        )

    def _wanted(self) -> int:
        if self._is_leaving:
            return 0
        connections = (each.connection for each in self._requests.targets(Members.ANY))
        round_trip = next((each.rtt.smoothed for each in connections if each), 0.0)
        return self._prefetch.count(round_trip, is_waiting=not self._in_progress)

    def _collect(self) -> None:
        taken, settled = self.inbox.collect_taken(), self.inbox.settled
        self._in_progress += taken
        self._unsent += taken
        while settled:
            self._unsent.append(settled.popleft())

    def _send(self, settlement: Settlement, now: float) -> None:
        pending = self._requests.submit(
            lambda request, _: settlement._replace(request=request), Members.KNOWN, now, self._on_outcome
        )
        pending.survives_abandonment = True
        if pending.outcome is None:
            self._in_flight.append(pending)

    def _on_outcome(self, outcome: Outcome, now: float) -> None:
        self._in_flight = [each for each in self._in_flight if each.outcome is None]


def _merged(ranges: Iterable[MessageRange]) -> list[MessageRange]:
    """Join adjacent ranges, and leave out that messages were taken if all of them are acknowledged too."""
    merged: list[MessageRange] = []
    for each in sorted(ranges, key=lambda each: (each.state, each.batch, each.first)):
        last = merged[-1] if merged else None
        is_adjacent = last and (last.state, last.batch, last.first + last.messages) == (each.state, *each[:2])
        if last and is_adjacent and last.messages + each.messages <= LONGEST_RANGE:
            merged[-1] = MessageRange(last.batch, last.first, last.messages + each.messages, last.state)
        else:
            merged.append(each)
    done = {each[:3] for each in merged if each.state != MessageState.TAKEN}
    return [each for each in merged if each.state != MessageState.TAKEN or each[:3] not in done]
