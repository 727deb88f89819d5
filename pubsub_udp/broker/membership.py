"""A client's place in a group. It is the outlet that leads to that client's connection."""

from typing import Final, Protocol

from pubsub_udp.broker.delivery_queue import Item
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.wire.control import Join, Settlement

MEMBER_WINDOW: Final = 1 << 20  # A member gets no more while so many bytes are on their way to it.


class Relay(Protocol):
    """Passes on what a client says to its group at other brokers."""

    def settle(self, settlement: Settlement, now: float) -> None: ...

    def leave(self, has_said_goodbye: bool, now: float) -> None: ...


class Membership:
    def __init__(self, member_id: int, group_id: str, join: Join, subscription: Subscription) -> None:
        self.id = member_id
        self.group_id = group_id
        self.join = join
        self.subscription = subscription  # It is in no index, and has only the queues to the client.
        self.session = subscription.session
        self.prefetch = 1
        self.relay: Relay | None = None

    @property
    def has_room(self) -> bool:
        return self.subscription.queued_bytes < MEMBER_WINDOW

    def is_away(self, now: float) -> bool:
        is_plain_sink = self.session.connection is None and self.session.sink is not None
        return not is_plain_sink and now >= self.session.away_at

    def is_ready(self, now: float) -> bool:
        sink = self.subscription.sink
        return sink is not None and self.has_room and sink.is_responsive(now)

    def send(self, topic: str, item: Item, now: float) -> None:
        self.subscription.put_from_group(topic, item, now)
