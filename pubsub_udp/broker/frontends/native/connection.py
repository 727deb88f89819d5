"""One connection of one client: turns its records into calls of the core, and is its session's sink."""

from collections.abc import Iterable
from functools import partial
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.broker.frontends.native.delivery_channel import DeliveryChannel
from pubsub_udp.broker.frontends.native.publish_channel import PublishChannel
from pubsub_udp.broker.receipt import Then
from pubsub_udp.broker.requests import submit
from pubsub_udp.broker.session import Session
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.listener import Listener, Peer
from pubsub_udp.transport.node import NEVER, format_address
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Close, Code, Command, Outcome, Request
from pubsub_udp.wire.deadlines import deadline_of
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind

MAX_UNREAD_REPLIES: Final = 256 << 20  # bytes


class NativeConnection:
    def __init__(self, core: BrokerCore, session: Session, peer: Peer, listener: Listener) -> None:
        self.session = session
        self.session_id = 0
        self.peer = peer
        self.opened_at = peer.cookie_time
        self._core = core
        self._connection = peer.connection
        self._listener = listener
        self._publish_channels: dict[int, PublishChannel] = {}
        self._delivery_channels: dict[DeliveryQueue, DeliveryChannel] = {}

    # The transport calls these.

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if not incoming.sequenced:
            return
        number = incoming.channel
        channel = self._publish_channels.get(number)
        if number == CONTROL_CHANNEL:
            self._on_control(incoming, now)
        elif incoming.kind == Kind.PUBLICATION:
            if channel is None:
                self._connection.inbound.release(number, cost(len(incoming.body)), now)
                raise MalformedPacket("a PUBLICATION is on a channel without a name")
            channel.receive(incoming, now)
        elif incoming.kind == Kind.CREATION and channel is None:
            creation, others = control.CREATION.decode(incoming.body), len(self._publish_channels)
            channel = PublishChannel(self._core, self.session, creation, number, self._connection, others)
            self._publish_channels[number] = channel
        elif incoming.kind == Kind.END and channel:
            self._publish_channels.pop(number).end_stream(has_left=False)

    def on_disconnected(self, close: Close | None, now: float) -> None:
        if close and close.code in (Code.OK, Code.FAILED):
            for channel in self._publish_channels.values():
                channel.end_stream(has_left=True)
            self._core.sessions.leave(self.session, "closed" if close.code == Code.OK else "failed", now)
        else:
            self._core.sessions.disconnect(self.session, now)

    def _on_control(self, incoming: Incoming, now: float) -> None:
        if self.has_too_many_replies:
            self._connection.close(Code.LIMIT, now, "too many outcomes are unacknowledged")
        elif incoming.kind == Kind.MESSAGE:
            self._core.commands.reply(self.session, control.OUTCOME.decode(incoming.body), now)
        elif codec := control.REQUEST_CODECS.get(incoming.kind):
            request: Request = codec.decode(incoming.body)
            deadline = deadline_of(request.ttl_us, incoming.born) if isinstance(request, Command) else NEVER
            if isinstance(request, Command) and request.name == control.CANCEL:
                self.session.open_requests.cancel(request.request, now)
            elif now < deadline:  # Otherwise its caller has given up, and reads no answer.
                submit(
                    self._core, self.session, request, partial(self._reply, request.request), now, deadline
                )

    def _reply(self, request: int, outcome: Outcome, now: float) -> None:
        self._send(Kind.MESSAGE, control.OUTCOME.encode(outcome._replace(request=request)), now)

    def _send(self, kind: int, body: bytes, now: float) -> None:
        """Send nothing once the session has left, since the client has then given up or asked again."""
        if self.session.connection is self:
            self._connection.send_control(kind, body, now)

    # The core calls these, which make up `Sink` and `ClientConnection`.

    def offer(self, queue: DeliveryQueue) -> None:
        if channel := self._delivery_channels.get(queue):
            self._connection.outbound.wake(channel.channel)
        else:
            self._delivery_channels[queue] = DeliveryChannel(queue, self._connection.outbound)

    def withdraw(self, queue: DeliveryQueue, now: float) -> None:
        self._connection.outbound.end_channel(self._delivery_channels.pop(queue).channel, now)

    def is_responsive(self, now: float) -> bool:
        return self.peer.is_responsive(now)

    def has_made_room(self, queues: Iterable[DeliveryQueue]) -> bool:
        """ACKs count as progress only while the link holds the client up, and not its application."""
        channels = [self._delivery_channels[queue] for queue in queues]
        counts_acks = not any(each.awaits_application for each in channels)
        return sum(each.has_progressed(counts_acks) for each in channels) > 0

    @property
    def address(self) -> str:
        return format_address(self._connection.path.remote)

    @property
    def away_at(self) -> float:
        return self.peer.away_at

    @property
    def last_heard(self) -> float:
        return self._connection.last_heard

    @property
    def round_trip(self) -> float:
        return self._connection.rtt.smoothed

    @property
    def has_too_many_replies(self) -> bool:
        return self._connection.outbound.control_queue.undelivered_cost > MAX_UNREAD_REPLIES

    def send_command(self, command: Command, now: float) -> Then:
        def cancel(now: float) -> None:
            record.expire(ttl_us)
            self._send(Kind.COMMAND, control.COMMAND.encode(Command(number, control.CANCEL)), now)

        number, ttl_us = command.request, command.ttl_us or 0
        record = self._connection.send_control(Kind.COMMAND, control.COMMAND.encode(command), now)
        return cancel

    def send_ring_view(self, view: bytes, now: float) -> None:
        self._connection.send_control(Kind.REDIRECT, view, now)

    def close(self, code: Code | None, now: float) -> None:
        if code is None:
            self._listener.forget(self.peer, now)
        else:
            self._connection.close(code, now)

    def on_detached(self) -> None:
        self.peer.handler = None
        self._publish_channels.clear()
