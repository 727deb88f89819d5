"""The table of topics: creates them on request or on first use, and evicts idle ones to make room."""

from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.advertisements import IMPLICIT, Advertisement, Advertisements
from pubsub_udp.broker.background import Work
from pubsub_udp.broker.cluster import AdvertisementEvent, TopicEvent
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.idle_topics import IdleTopics, Topic
from pubsub_udp.broker.limits import Quota
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.topic_state import TopicState

EXPIRY_WORK: Final = 10  # Removing a topic, and telling others, takes as long as so many rows of a table.


class Topics:
    def __init__(self, context: Context) -> None:
        self.by_name: dict[str, Topic] = {}
        self.advertisements = Advertisements(self._on_advertisement)
        self.idle = IdleTopics(context.settings.grace, self.by_name, self.advertisements.publishers)
        self.on_change: Callable[[str, int | None, TopicState], None] = lambda *_: None  # The log sets it.
        self._context = context

    def get(self, name: str) -> Topic:
        """Return the topic, or one without history if it is not in the table."""
        return self.by_name.get(name) or Topic(name, 0)

    def create(
        self,
        name: str,
        history: int | None = None,
        creator: Quota | None = None,
        origin: TopicState = TopicState.CREATED,
    ) -> Answer:
        """Create a topic or set its depth of history for a client here, and tell the other brokers."""
        known = self.by_name.get(name)
        if known is None and creator and (refusal := self._make_room(creator, True)):
            return refusal
        if known is None and (refusal := self._make_room(None, True)):
            return refusal
        if known is None or history is not None or origin < known.origin:
            self._put(name, history, origin, creator)
            self._context.events.notify(TopicEvent(name, history, origin))
        return (Code.ALREADY_EXISTS, "") if known else DONE

    def use(
        self, name: str, creator: Quota | None = None, origin: TopicState = TopicState.PUBLISHED
    ) -> Answer:
        """Return DONE if the topic exists, or could be created on this first use."""
        if topic := self.by_name.get(name):
            if origin < topic.origin:
                self.create(name, None, None, origin)
            return DONE
        if self._context.settings.strict_topics and not name.startswith(SESSION_PREFIX):
            return Code.NO_SUCH_TOPIC, name
        return self.create(name, None, creator, origin)

    def learn(self, name: str, history: int | None, origin: TopicState) -> None:
        """Enter what another broker has told of a topic, unless the table is full of topics in use."""
        is_new = name not in self.by_name
        # Evicting a topic that another broker has just asked to keep would start an endless exchange.
        if not is_new or self._make_room(None, takes_recent=False) is None:
            self._put(name, history, origin, None)
            if is_new and origin == TopicState.SUBSCRIBED:
                self.idle.leave_expiry_to_others(name)

    def restore(self, name: str, history: int | None, origin: TopicState) -> None:
        """Enter a topic without telling anybody, as when it comes from the log."""
        depth = self._context.settings.history if history is None else history
        self.by_name[name] = Topic(name, depth, origin)

    def forget(self, name: str) -> None:
        """Take a topic out of the table without telling anybody, as when it moves to another broker."""
        self.idle.forget(name)
        if (topic := self.by_name.pop(name, None)) and topic.creator:
            topic.creator.topics -= 1

    def remove(self, name: str, state: TopicState = TopicState.EVICTED) -> None:
        """Remove a topic here. Evicting loses nothing: what is queued stays, and the next use makes it."""
        self.forget(name)
        self.on_change(name, None, state)

    def review(self, now: float) -> None:
        self.idle.review(now)
        if self.idle.next_to_expire() is not None:
            self._context.jobs.run(self, self._expire())

    def _put(self, name: str, history: int | None, origin: TopicState, creator: Quota | None) -> None:
        """Enter or update a topic. The depth applies also to one that first use has created already."""
        if name not in self.by_name:
            self.restore(name, history, origin)
            if creator:
                self.by_name[name].creator = creator
                creator.topics += 1
        topic = self.by_name[name]
        topic.origin = min(origin, topic.origin)
        if history is not None:
            topic.history = history
        self.on_change(name, history, topic.origin)
        self.idle.touch(name)

    def _make_room(self, creator: Quota | None, takes_recent: bool) -> Answer | None:
        """Evict an idle topic if the client's topics, or all, are at their limit. Refuse if none is idle."""
        setting = "max_client_topics" if creator else "max_topics"
        refusal = self._context.limits.refusal(
            setting, (creator.topics if creator else len(self.by_name)) + 1
        )
        if refusal and (idle := self.idle.next_to_evict(creator, takes_recent)) is not None:
            self.remove(idle)
            self._context.events.notify(TopicEvent(idle, None, TopicState.EVICTED))
            return None
        return refusal

    def _expire(self) -> Work[None]:
        while (name := self.idle.next_to_expire()) is not None:
            self.remove(name)
            self._context.events.notify(TopicEvent(name, None, TopicState.EXPIRED))
            yield EXPIRY_WORK

    def _on_advertisement(self, client: str, topic: str, advertisement: Advertisement, present: bool) -> None:
        self._context.events.notify(AdvertisementEvent(client, topic, *advertisement, present))
        if advertisement is not IMPLICIT:
            (self.idle.hold if present else self.idle.release)(topic)
        elif not present:
            self.idle.touch(topic)
