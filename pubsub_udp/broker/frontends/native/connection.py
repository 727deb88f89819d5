"""One run of one client, across its connections."""

from collections.abc import Callable

from pubsub_udp.broker.frontends.native.publish_channel import PublishChannel
from pubsub_udp.broker.keys import Key
from pubsub_udp.broker.requests import Facilities, Requests
from pubsub_udp.broker.session import MAX_UNREAD_OUTCOMES, Member
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.control import CREATION, OUTCOME, REQUEST_CODECS, Close, Code
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind


class Session:
    def __init__(
        self,
        member: Member,
        session_id: int,
        facilities: Facilities,
        on_left: Callable[["Session", Close, float], None],
    ) -> None:
        self.member = member
        self.session_id = session_id
        self.cookie_time = 0.0  # of its latest connection
        self.announced_away = False
        self.requests = Requests(member, facilities)
        self._exchange = facilities.exchange
        self._commands = facilities.commands
        self._on_left = on_left
        self._inlets: dict[int, PublishChannel] = {}

    def attach(self, peer: Peer) -> None:
        self.member.peer, self.cookie_time, peer.handler = peer, peer.cookie_time, self

    def detach(self, now: float) -> None:
        """Subscriptions go on queueing, and attach again one by one as the client asks for them."""
        self.member.disconnect()
        self._inlets.clear()
        self.requests.open.cancel_all(now)
        self._commands.remove(self.member, now)
        for subscription in self.requests.subscriptions.values():
            subscription.detach(now)

    def change_key(self, key: Key, now: float) -> None:
        """After `detach`. What else it had registered is judged anew when it comes back."""
        self.member.key, self.requests.will = key, None
        self._exchange.advertisements.withdraw_all(self.member)
        for subscription in list(self.requests.subscriptions.values()):
            if not all(map(key.may_subscribe, subscription.patterns)):
                self._exchange.unsubscribe(subscription, now)

    def end(self, now: float) -> None:
        self.detach(now)
        self._exchange.advertisements.withdraw_all(self.member)
        for subscription in list(self.requests.subscriptions.values()):
            self._exchange.unsubscribe(subscription, now)

    def on_disconnected(self, close: Close | None, now: float) -> None:
        if close and close.code in (Code.OK, Code.FAILED):
            for inlet in self._inlets.values():
                inlet.end_stream(has_left=True)
            self._on_left(self, close, now)
        else:
            self.detach(now)

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        peer = self.member.peer
        if peer is None or not incoming.sequenced:
            return
        channel = incoming.channel
        inlet = self._inlets.get(channel)
        if channel == CONTROL_CHANNEL:
            self._on_control(incoming, peer, now)
        elif incoming.kind == Kind.PUBLICATION:
            if inlet is None:
                peer.connection.inbound.release(channel, cost(len(incoming.body)), now)
                raise MalformedPacket("a PUBLICATION is on a channel without a name")
            inlet.receive(incoming, now)
        elif incoming.kind == Kind.CREATION and inlet is None:
            creation = CREATION.decode(incoming.body)
            self._inlets[channel] = PublishChannel(
                creation, self.member, channel, peer.connection, self._exchange, len(self._inlets)
            )
        elif incoming.kind == Kind.END and inlet:
            self._inlets.pop(channel).end_stream()

    def _on_control(self, incoming: Incoming, peer: Peer, now: float) -> None:
        if peer.connection.outbound.control_queue.undelivered_cost > MAX_UNREAD_OUTCOMES:
            peer.connection.close(Code.LIMIT, now, "too many outcomes are unacknowledged")
        elif incoming.kind == Kind.MESSAGE:
            self._commands.reply(self.member, OUTCOME.decode(incoming.body), now)
        elif codec := REQUEST_CODECS.get(incoming.kind):
            self.requests.handle(codec.decode(incoming.body), peer, incoming.born, now)
