"""The one way into the core for messages, whatever protocol has brought them.

A batch is checked, dropped if it is a repeat, appended to the log, and handed to the cluster or straight to
the subscriptions. Each of those may hold its receipt. A front end confirms the batch to its publisher only
after the last release, and that is what makes "confirmed" mean "kept".
"""

from collections.abc import Sequence

from pubsub_udp.broker.advertisements import IMPLICIT, Advertisement
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.idle_topics import Topic
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.permissions import denial, session_topic_denial
from pubsub_udp.broker.receipt import DONE, Answer, Receipt
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.session_topics import swap_refusal
from pubsub_udp.broker.spooled_streams import SpooledStreams
from pubsub_udp.broker.subscriptions import Subscriptions
from pubsub_udp.broker.topics import Topics
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import SESSION_PREFIX, check_name, check_topic
from pubsub_udp.transport.cursors import Cursors, Position
from pubsub_udp.wire.batch import PLAIN
from pubsub_udp.wire.control import Code


class Publishing:
    def __init__(
        self, context: Context, topics: Topics, log: MessageLog, subscriptions: Subscriptions
    ) -> None:
        self.published = 0  # messages
        self.cursors = Cursors(Position, context.settings.max_streams)
        self.spooled = SpooledStreams(context.settings, log)
        self._context = context
        self._topics = topics
        self._advertisements = topics.advertisements
        self._log = log
        self._subscriptions = subscriptions

    def refusal(self, session: Session, topic: str) -> Answer | None:
        """Return why the client may never publish on the topic, or None."""
        if topic.startswith(SESSION_PREFIX):
            return session_topic_denial(self._context, session, topic)
        try:
            check_topic(topic)
        except InvalidArgument as error:
            return Code.INVALID, str(error)
        return denial(
            self._context, session, lambda key: None if key.may_publish(topic) else f"publish on {topic!r}"
        )

    def may_publish_as(self, session: Session, name: str) -> bool:
        """Return whether the client may send a spool's messages that bear another name than its own.

        Its key must allow the name. The name may be in use, but only by a client of the same key.
        """
        try:
            check_name(name, "client name")
        except InvalidArgument:
            return False
        keys, holder = self._context.keys, self._context.sessions.get(name, session)
        if keys is None or session.key is None:
            return keys is None
        return holder.key_name == session.key_name and keys.may_go_by(session.key, name)

    def unavailable_reason(self, topic: str, size: int) -> str | None:
        """Return why a batch of this size cannot be taken at present, or None."""
        return self._context.placement.unavailable_reason(topic) or self._log.append_problem(topic, size)

    def publish(
        self, session: Session, topic: str, batch: Batch, receipt: Receipt | None, now: float
    ) -> Answer:
        """Take a batch from a client. The caller then releases its hold on the receipt, with the code.

        Without a receipt the publisher is never held back, and is taken to send nothing twice. It then
        leaves no cursor and no advertisement behind.
        """
        context, head = self._context, batch.head
        # A client that has an advertisement for the topic has passed these checks before.
        is_checked = topic in self._topics.by_name and (
            not (context.keys or session.key) or topic in self._advertisements.by_session.get(session, ())
        )
        if (not is_checked or topic[0] == "$") and (refusal := self.refusal(session, topic)):
            return refusal
        if not context.is_accepting:
            return Code.SHUTTING_DOWN, ""
        if reason := self.unavailable_reason(topic, len(batch.body)):
            return Code.UNAVAILABLE, reason
        cursor = self._cursor(topic, head.stream, now) if receipt else None
        if receipt and cursor and head.last <= cursor.reached:
            self._log.hold_until_kept(receipt, topic)
            if self._advertisements.for_publication(session, topic, now):
                context.forwarder.forward_repeat(topic, batch, receipt, now)
            return DONE
        if head.handling is not PLAIN and (refusal := self._retain_refusal(topic, batch, now)):
            return refusal
        recipient = head.handling.recipient
        is_elsewhere = recipient is None or not self._subscriptions.is_subscribed(recipient, topic)
        if is_elsewhere and (refusal := context.forwarder.refusal(recipient)):
            return (Code.UNAVAILABLE, "") if context.placement.awaits_clients else refusal
        if (answer := self._topics.use(topic, session.quota)) != DONE:
            return answer
        advertisement: Advertisement | None = IMPLICIT
        if cursor:
            if head.first <= cursor.reached:  # A spool cuts its batches anew each time that it sends them.
                new = range(cursor.reached + 1 - head.first, head.messages)
                (batch,) = OpenedBatch(batch).parts(new, filtered=False)
            cursor.reached = head.last
            advertisement = self._advertisements.for_publication(session, topic, now)
        if advertisement:
            self.distribute(self._topics.by_name[topic], batch, now, advertisement.filters, receipt)
        else:
            self._topics.by_name[topic].suppressed += head.messages
            context.trace.note_batch("dropped", topic, batch, why="a stronger publisher owns the topic")
        return DONE

    def _retain_refusal(self, topic: str, batch: Batch, now: float) -> Answer | None:
        handling = batch.head.handling
        if handling.is_retained_copy:
            return Code.INVALID, "only a broker may mark a message as a retained copy"
        if not handling.retain:
            return None
        if handling.recipient is not None:
            return Code.INVALID, "a message with a recipient cannot be retained"
        is_record = topic.startswith(SESSION_PREFIX)
        if is_record and (refusal := swap_refusal(batch, self._log.retained.get(topic, now))):
            return refusal
        if reason := self._log.append_problem(topic, 2 * len(batch.body)):  # The store writes it twice.
            return Code.UNAVAILABLE, reason
        return self._log.retained.refusal_of(topic, batch)

    def _cursor(self, topic: str, stream: int, now: float) -> Position:
        cursor = self.cursors.of(stream, now)
        # In a routed network, what was written before a crash may still have to reach the other brokers.
        if self._log.has_every_message:
            cursor.reached = max(cursor.reached, self._log.last_index(topic, stream))
        return cursor

    def end_stream(self, session: Session, topic: str, stream: int | None, has_left: bool) -> None:
        """Note that the client has stopped publishing on the topic, and will resend nothing of `stream`."""
        self._advertisements.withdraw_implicit(session, topic)
        if stream is not None:
            self.cursors.forget(stream)
            if has_left:  # Otherwise the stream may go on at the topic's next owner in a ring.
                self._log.end_stream(topic, stream)

    def distribute(
        self,
        topic: Topic,
        batch: Batch,
        now: float,
        advertised: Sequence[Filter] = IMPLICIT.filters,
        receipt: Receipt | None = None,
    ) -> None:
        """Log and deliver a batch that needs no more checks. The broker's own messages enter here."""
        topic.published += batch.head.messages
        self.published += batch.head.messages
        batch = self._log.append(topic, batch, receipt)
        self._topics.idle.on_published(topic.name)
        if self._context.forwarder.forward(topic.name, batch, advertised, receipt, now):
            return
        if not self._subscriptions.deliver(topic.name, batch, now, receipt):
            # A persistent log may keep it for a subscriber that is away.
            who = "subscriber that is here" if self._log.is_persistent else "subscription"
            self._context.trace.note_batch("dropped", topic.name, batch, why=f"no {who} matches")
