"""All that the core knows of other brokers: it reports events, asks for placement, and forwards.

The bodies of the methods are the answers of a broker that is alone. A routed network replaces the events
and the forwarding. A ring replaces the events and the placement, since its clients go to each owner
themselves.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.membership import Membership
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import Answer, OnAnswer, Receipt, Then
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.matching.filters import Filter
from pubsub_udp.wire.control import EVICT, Advertise, Code, Command, Join, Outcome, Subscribe
from pubsub_udp.wire.topic_state import TopicState


class PresenceEvent(NamedTuple):
    session: Session
    is_away: bool | None  # None means that the session has ended.


class SubscriptionEvent(NamedTuple):
    client: str
    pattern: str
    where: Filter
    present: bool


class AdvertisementEvent(NamedTuple):
    client: str
    topic: str
    filters: Sequence[Filter]
    strength: int | None
    present: bool


class ServiceEvent(NamedTuple):
    client: str
    command: str
    present: bool


class TopicEvent(NamedTuple):
    name: str
    history: int | None
    state: TopicState


Event = PresenceEvent | SubscriptionEvent | AdvertisementEvent | ServiceEvent | TopicEvent


class Events(Protocol):
    def admit(self, session: Session, now: float) -> Code:
        """Return whether a client whose name is free here may connect."""
        return Code.OK

    def notify(self, event: Event) -> None:
        """Take note of a change in this broker's tables."""
        return

    def when_settled(self, then: Then, now: float, change: Subscription | Advertise | None = None) -> None:
        """Call `then` once all events so far, and `change` in particular, are in effect everywhere."""
        then(now)


class Placement(Protocol):
    @property
    def awaits_clients(self) -> bool:
        """Return whether clients are still following their topics, commands and names to this broker."""
        return False

    def owns(self, key: str) -> bool:
        """Return whether this broker is in charge of a topic, a command or a client's name."""
        return True

    def unavailable_reason(self, topic: str | None) -> str | None:
        """Return why the topic, or with None one of this broker's topics, cannot be used here now."""
        return None

    def membership_problem(self, epoch: int | None = None) -> str | None:
        """Return why this broker serves no client now, or none that goes by that epoch of the ring."""
        return None


class Forwarder(Protocol):
    def may_be_wanted(self, topic: str) -> bool:
        """Return whether another broker may have a subscriber for the topic."""
        return False

    def refusal(self, recipient: str | None) -> Answer | None:
        """Return why a batch cannot be taken. Its recipient, if it has one, is not subscribed here."""
        return None if recipient is None else (Code.NO_SUCH_CLIENT, "")

    def forward(
        self, topic: str, batch: Batch, advertised: Sequence[Filter], receipt: Receipt | None, now: float
    ) -> bool:
        """Deliver the batch here and elsewhere, or return False to leave the delivery to the core."""
        return False

    def forward_repeat(self, topic: str, batch: Batch, receipt: Receipt, now: float) -> None:
        """Hold the receipt of a batch that was sent again, until its first copy has arrived everywhere."""
        return

    def fetch_past(self, subscription: Subscription, request: Subscribe, now: float) -> bool:
        """Gather a new subscription's history or replay, or return False if the core has all of it."""
        return False

    def join(self, membership: Membership, join: Join, then: OnAnswer, now: float) -> bool:
        """Put a member into its group, wherever that is, or return False if groups are always here."""
        return False

    def call(self, caller: str, command: Command, request: OpenRequest, now: float) -> None:
        """Pass on a command that no client here serves, or the eviction of a client that is not here."""
        request.reply(Outcome(0, Code.NO_SUCH_CLIENT if command.name == EVICT else Code.NO_SERVER), now)


class Standalone(Events, Placement, Forwarder):
    """The cluster of a broker that has no others."""
