"""What a broker's own parts tell, and ask of, the other brokers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pubsub_udp.broker.advertisements import Advertisement
from pubsub_udp.broker.answer import Answer
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.tree.convergence import Then
from pubsub_udp.matching.filters import Filter
from pubsub_udp.wire.control import EVICT, Code, Command, Outcome, Subscribe
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.topic_state import TopicState

if TYPE_CHECKING:
    from pubsub_udp.broker.exchange import Exchange, Topic


class Federation:
    """These are the answers where there are no others. `Network` and `Ring` override what differs."""

    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange

    @property
    def awaits_clients(self) -> bool:
        """Whether clients are still following their topics, commands and names to this broker."""
        return False

    def on_presence(self, member: Member, is_away: bool | None) -> None:
        """None if the client has left."""

    def on_subscription(self, client: str, pattern: str, where: Filter, present: bool) -> None:
        pass

    def on_advertisement(
        self, member: Member, topic: str, advertisement: Advertisement, present: bool
    ) -> None:
        pass

    def on_offer(self, member: Member, command: str, present: bool) -> None:
        pass

    def on_topic(self, name: str, history: int | None, state: TopicState) -> None:
        pass

    def when_settled(self, then: Then, now: float) -> None:
        """Once all that was told so far holds at every broker that it concerns."""
        then(now)

    def when_rivals_are_known(self, then: Then, now: float) -> None:
        """Once the strengths that others have declared can be relied on."""
        self.when_settled(then, now)

    def when_standing(self, subscription: Subscription, then: Then, now: float) -> None:
        """Once every later publication will reach it."""
        self.when_settled(then, now)

    def owns(self, key: str) -> bool:
        """Whether this is the broker for a topic, a command or a client's name."""
        return True

    def obstacle(self, topic: str | None) -> str | None:
        """Why the topic, or one of all that this broker owns, cannot be used here at present."""
        return None

    def obstacle_to_members(self, epoch: int | None) -> str | None:
        """Why nothing can be asked here at present, or not by a client that goes by that epoch."""
        return None

    def may_be_wanted(self, topic: str) -> bool:
        """Whether another broker may have a subscriber for it."""
        return False

    def on_returning_client(self, now: float) -> None:
        """Note that a client which has no session here has been connected before."""

    def objection_to_client(self, rts: Rts, key_name: str) -> Code:
        return Code.OK

    def objection_to_batch(self, topic: str, recipient: str | None) -> Answer | None:
        is_wanted = recipient is None or self._exchange.is_subscribed(recipient, topic)
        return None if is_wanted else (Code.NO_SUCH_CLIENT, "")

    def route(
        self, topic: "Topic", batch: Batch, advertised: Sequence[Filter], receipt: Receipt | None, now: float
    ) -> bool:
        """Delivers it, here and elsewhere. False leaves it to the exchange, which has all subscribers."""
        return False

    def repeat(self, topic: str, batch: Batch, receipt: Receipt, now: float) -> None:
        """Its publisher has sent it again, and the first copy may not have arrived everywhere."""

    def recall(self, subscription: Subscription, request: Subscribe, now: float) -> bool:
        """Gathers a new subscription's history or replay. False leaves it to the exchange, which has all."""
        return False

    def call(self, caller: Member, command: Command, request: OpenRequest, now: float) -> None:
        """For a command that no client here serves, or the eviction of a client that is not here."""
        request.reply(Outcome(0, Code.NO_SUCH_CLIENT if command.name == EVICT else Code.NO_SERVER), now)
