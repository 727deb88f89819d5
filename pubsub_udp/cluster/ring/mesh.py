"""Keeps a link to every other member, and one ordered stream of records to each."""

from collections import Counter
from collections.abc import Callable, Iterable

from pubsub_udp.cluster.links.dial import Dial
from pubsub_udp.cluster.links.link import Link
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.transport.node import Address, addresses_like, plain_host, scope_of
from pubsub_udp.transport.records import Record
from pubsub_udp.transport.side_channel import SideChannel
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import STANDING, MemberStatus, RingMember


class RingPeer:
    """Stands for a broker that has identified itself. Of several links to it, one carries all we send."""

    def __init__(self, broker: int, link: Link) -> None:
        self.broker = broker
        self.link = link
        self.channel = SideChannel(link.connection, "$copies", 0)

    def send(self, kind: int, body: bytes, born: float = 0.0) -> None:
        self.channel.put(Record(kind, body, born or self.link.connection.last_heard))


class Mesh:
    def __init__(
        self, links: LinkManager, own_address: Address, grace: float, on_peer: Callable[[RingPeer], None]
    ) -> None:
        self.peers: dict[int, RingPeer] = {}
        self.broker_of: dict[Link, int] = {}
        self.copied: Counter[str] = Counter()  # messages, by the peer's name
        self._links = links
        self._own_address = own_address
        self._grace = grace
        self._on_peer = on_peer
        self._seeds = [*links.dials, *links.duplicates]
        self._dials: dict[tuple[str, int], tuple[Dial, float]] = {}  # with when it was last wanted
        self._sent_status: dict[Link, MemberStatus] = {}
        self._sent_view: dict[Link, bytes] = {}

    @property
    def seeds(self) -> list[Dial]:
        """Return the dials of the peers that the broker was started with."""
        return [dial for dial in self._seeds if not dial.is_self and dial in self._links.dials]

    def identify(self, link: Link, broker: int) -> None:
        self.broker_of[link] = broker
        if broker not in self.peers:
            self.peers[broker] = RingPeer(broker, link)
            self._on_peer(self.peers[broker])

    def remove(self, link: Link) -> int | None:
        """Forget a link, and return the broker that it led to. Another link to that broker takes over."""
        self._sent_status.pop(link, None)
        self._sent_view.pop(link, None)
        broker = self.broker_of.pop(link, None)
        if broker is not None and self.peers[broker].link is link:
            del self.peers[broker]
            for other in [each for each, whose in self.broker_of.items() if whose == broker][:1]:
                self.identify(other, broker)
        return broker

    def broadcast(self, status: MemberStatus, view: bytes, now: float) -> None:
        for link in self._links.up:
            if view and self._sent_view.get(link) != view:
                self._sent_view[link] = view
                link.connection.send_control(Kind.REDIRECT, view, now)
            if self._sent_status.get(link) != status:
                self._sent_status[link] = status
                seen_as = plain_host(link.connection.path.remote[0])
                link.connection.send_control(
                    Kind.STANDING, STANDING.encode(status._replace(seen_as=seen_as)), now
                )

    def call(self, members: Iterable[RingMember], now: float) -> None:
        """Dial the members. Go on dialing former ones for a while, in case they restart without a seed."""
        for member in members:
            address = member.host, member.port
            dial = before = self.dial_of(member)
            # Choose the dial anew, since a seed whose name has moved no longer calls the member's address.
            if member.host and member.broker not in self.peers and not (dial and dial.link):
                dial = self._links.dial(addresses_like(self._own_address, *address, self._scopes()))
            if dial:
                self._dials[address] = dial, now
            if before and before is not dial:
                self._hang_up(before)
        for address, (dial, wanted_at) in list(self._dials.items()):
            if now - wanted_at > self._grace and not dial.link:
                del self._dials[address]
                self._hang_up(dial)

    def dial_of(self, member: RingMember) -> Dial | None:
        address = member.host, member.port
        return self._dials[address][0] if address in self._dials else None

    def _hang_up(self, dial: Dial) -> None:
        if dial not in self._seeds:
            self._links.hang_up(dial)

    def _scopes(self) -> list[int]:
        """Return the interfaces on which link-local members can be: its own, or those of its peers."""
        if own := scope_of(self._own_address):
            return [own]
        peers = [link.connection.path.remote for link in self._links.up]
        peers += [address for dial in self._seeds for address in dial.addresses]
        return sorted(set(map(scope_of, peers)) - {0})
