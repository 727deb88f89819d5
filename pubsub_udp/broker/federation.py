"""What a broker's own parts tell, and ask of, the other brokers."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from pubsub_udp.broker.answer import Answer
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.member import Member
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.matching.filters import Filter
from pubsub_udp.routing.convergence import Then
from pubsub_udp.wire.control import Code, Command, Outcome, Subscribe
from pubsub_udp.wire.handshake import Rts

if TYPE_CHECKING:
    from pubsub_udp.broker.advertisements import Advertisement
    from pubsub_udp.broker.exchange import Topic

Reply = Callable[[Outcome, float], None]


class Federation(Protocol):
    def on_presence(self, member: Member, is_away: bool | None) -> None:
        """None if the client has left."""

    def on_subscription(self, client: str, pattern: str, where: Filter, present: bool) -> None: ...

    def on_advertisement(
        self, member: Member, topic: str, advertisement: "Advertisement", present: bool
    ) -> None: ...

    def on_offer(self, member: Member, command: str, present: bool) -> None: ...

    def on_topic(self, name: str, history: int | None, present: bool) -> None: ...

    def when_settled(self, then: Then, now: float) -> None:
        """Once all that was told so far holds at every broker that it concerns."""

    def when_rivals_are_known(self, then: Then, now: float) -> None:
        """Once the strengths that others have declared can be relied on."""

    def owns(self, key: str) -> bool:
        """Whether this is the broker for a topic, a command or a client's name."""

    def obstacle(self, topic: str | None) -> str | None:
        """Why the topic, or one of all that this broker owns, cannot be used here at present."""

    def obstacle_to_members(self, epoch: int | None) -> str | None:
        """Why nothing can be asked here at present, or not by a client that goes by that epoch."""

    def may_be_wanted(self, topic: str) -> bool:
        """Whether another broker may have a subscriber for it."""

    def objection_to_client(self, rts: Rts, key_name: str) -> Code: ...

    def objection_to_batch(self, topic: str, recipient: str | None) -> Answer | None: ...

    def publish(
        self, topic: "Topic", batch: Batch, advertised: Sequence[Filter], receipt: Receipt | None, now: float
    ) -> None:
        """Delivers it, here and elsewhere."""

    def repeat(self, topic: str, batch: Batch, receipt: Receipt, now: float) -> None:
        """Its publisher has sent it again, and the first copy may not have arrived everywhere."""

    def forget_stream(self, stream: int) -> None: ...

    def recall(self, subscription: Subscription, request: Subscribe, now: float) -> None:
        """Starts a new subscription with the history or the replay that it asks for."""

    def when_standing(self, subscription: Subscription, then: Then, now: float) -> None:
        """Once every later publication will reach it."""

    def call(self, caller: Member, command: Command, reply: Reply, now: float) -> None:
        """For a command that no client here serves, or the eviction of a client that is not here."""
