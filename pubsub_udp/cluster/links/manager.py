"""Dials peers and accepts their calls. The links share the broker's socket with its clients."""

from collections.abc import Sequence
from random import Random

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.cluster.links.dial import Dial
from pubsub_udp.cluster.links.link import Link, LinkTable
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.listener import Listener, Peer
from pubsub_udp.transport.liveness import OVERDUE
from pubsub_udp.transport.node import NEVER, Address, Logger, Path, SendError, Transmit
from pubsub_udp.transport.sealed_handshake import SECRET_SIZE
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.datagram import connection_of, directions
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind


class LinkManager(LinkTable):
    def __init__(self, own: Rts, listener: Listener, random: Random, log: Logger) -> None:
        super().__init__(own, random, log)
        self.dials: dict[Dial, None] = {}
        self.duplicates: list[Dial] = []  # These are idle while other dials call all their addresses.
        self._keys: Keyring | None = None
        self._listener = listener
        self._dial_at: dict[Address, Dial] = {}
        self._named: list[Dial] = []  # These call host names, so their addresses can change.
        self._needs_index = False
        self._accepted: dict[Link, Peer] = {}

    def dial(self, addresses: Destination | Sequence[Address]) -> Dial:
        """Start calling one broker. If a dial already calls one of its fixed addresses, return that dial."""
        destination = Destination.of(addresses)
        if not destination.has_names:
            for address in destination.addresses:
                if known := self._dial_for(address):
                    return known
        dial = Dial(destination, self)
        if destination.has_names:
            self._named.append(dial)
        self._index(dial)
        return dial

    def hang_up(self, dial: Dial) -> None:
        """Stop a dial that has no link."""
        self.dials.pop(dial, None)
        self.duplicates = [each for each in self.duplicates if each is not dial]
        self._index_all()

    def _dial_for(self, remote: Address) -> Dial | None:
        """Return the dial of an address. A link-local peer without a scope may answer on any interface."""
        return self._dial_at.get(remote) or self._dial_at.get((*remote[:2], 0, 0))

    def _index(self, dial: Dial) -> None:
        """Give each address one dial, since a peer ends a link when a second comes from the same socket."""
        free = [address for address in dial.addresses if address not in self._dial_at]
        self._dial_at |= dict.fromkeys(free, dial)
        if free or dial.link or not dial.addresses:
            self.dials[dial] = None
        else:
            self.dials.pop(dial, None)
            self.duplicates.append(dial)
            dial.dialer = None

    def _index_all(self) -> None:
        dials, self.duplicates, self._dial_at = [*self.dials, *self.duplicates], [], {}
        self._needs_index = False
        for dial in sorted(dials, key=lambda dial: dial.link is None):
            self._index(dial)

    def set_keys(self, keys: Keyring, now: float) -> None:
        key = keys.for_calling_peers
        # Without such a key it calls with one that nobody knows, rather than unsealed.
        self._keys, self.secret = keys, key.secret if key else self.random.randbytes(SECRET_SIZE)
        for peer in self._accepted.values():
            if not self._may_link(peer.secret):
                peer.connection.close(Code.WRONG_KEY, now)
        for dial in self.dials:
            if dial.dialer and dial.dialer.secret != self.secret:
                dial.dialer.close(Code.UNAVAILABLE, now)
            dial.call_soon(now)

    def _may_link(self, secret: bytes | None) -> bool:
        key = self._keys.by_secret.get(secret or b"") if self._keys else None
        return self._keys is None or (key is not None and key.peer)

    def admit(self, peer: Peer, rts: Rts, now: float) -> Code:
        if self.is_closing or rts.instance == self.own.instance:
            return Code.SHUTTING_DOWN
        remote = peer.connection.path.remote
        if not self._may_link(peer.secret):
            self.warn_of_refusal(remote, "its key may not be used to link brokers")
            return Code.DENIED
        earlier = [link for link, each in self._accepted.items() if each.connection.path.remote == remote]
        if any(peer.cookie_time < self._accepted[link].cookie_time for link in earlier):
            return Code.UNAVAILABLE  # This is a late RTS of a call that was given up.
        for link in earlier:
            self._listener.forget(self._accepted[link], now)
        code = self.check_peer(rts.name, rts.instance, rts.routing, now)
        # Others may not have noticed yet that it has restarted.
        if code == Code.OK or (code == Code.NAME_IN_USE and any(each.name == rts.name for each in earlier)):
            peer.handler = link = self.add(peer.connection, rts.instance, rts.name, now)
            self._accepted[link] = peer
            return Code.OK
        self.warn_of_refusal(remote, self.explain(code, rts.name, rts.routing))
        return code

    def remove(self, link: Link, now: float) -> None:
        self._accepted.pop(link, None)
        self._needs_index = bool(self._named)
        super().remove(link, now)

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        """Pass a datagram from another broker's listener to the dial that called it."""
        dial = self._dial_at.get(path.remote) or self._dial_for(path.remote)
        if dial and dial.dialer:
            dial.receive(data, segment_size, path, now)
        else:
            self._listener.receive(data, segment_size, path, now)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        # What the listener sends bears any connection id that a stranger has chosen.
        for dial in () if any(directions(start_of_datagram, len(start_of_datagram))) else self.dials:
            dial.unreachable(connection_of(start_of_datagram), now)
        self.review(now)

    def send_failed(self, error: SendError, now: float) -> None:
        link = next((each for each in self.up if each.connection.path.remote == error.remote), None)
        is_lasting = (link or self._dial_for(error.remote)) and self.send_errors.note(error, now)
        if is_lasting and link:
            self.log.warning("cannot send to the peer %r: %s", link.name, error.problem)

    def review(self, now: float) -> None:
        self.send_errors.expire(now)
        for dial in self._named:
            if dial.is_self or dial not in self.dials:
                dial.look_up_while_idle(now)
        for peer in self._accepted.values():
            connection = peer.connection
            is_overdue = now - connection.last_heard > OVERDUE * connection.keepalive
            if is_overdue and not connection.parameters.is_metered:  # Test whether its port is closed.
                connection.outbound.notify(Kind.HEARTBEAT, CONTROL_CHANNEL, b"")
        for peer in [each for each in self._accepted.values() if not each.is_responsive(now)]:
            self._listener.forget(peer, now)

    def poll(self, now: float) -> list[Transmit]:
        for dial in self._named:
            self._needs_index |= dial.take_new_addresses(now)
        if self._needs_index:
            self._index_all()
        return [transmit for dial in list(self.dials) for transmit in dial.poll(now)]

    def deadline(self) -> float:
        return min((dial.deadline() for dial in self.dials), default=NEVER)

    @property
    def has_work(self) -> bool:
        """Return whether a dialed link needs a poll. The listener answers for the accepted ones."""
        return any(dial.dialer and dial.dialer.needs_poll for dial in self.dials)

    def close_all(self, now: float) -> None:
        self.is_closing = True
        for dial in [*self.dials, *self.duplicates]:
            dial.close(Code.SHUTTING_DOWN, now)
