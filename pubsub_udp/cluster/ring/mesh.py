"""A link to every other member, and one ordered stream of records to each."""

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
    """A broker that has said who it is. Of several links to it, one carries all that we send."""

    def __init__(self, broker: int, link: Link) -> None:
        self.broker = broker
        self.link = link
        self.copies = SideChannel(link.connection, "$copies", 0)

    def send(self, kind: int, body: bytes, born: float = 0.0) -> None:
        self.copies.put(Record(kind, body, born or self.link.connection.last_heard))


class Mesh:
    def __init__(
        self, links: LinkManager, own_address: Address, grace: float, greet: Callable[[RingPeer], None]
    ) -> None:
        self.fellows: dict[int, RingPeer] = {}
        self.broker_of: dict[Link, int] = {}
        self._links = links
        self._own_address = own_address
        self._grace = grace
        self._greet = greet
        self._seeds = [*links.dials, *links.duplicates]
        self._dials: dict[tuple[str, int], tuple[Dial, float]] = {}  # with when it was last wanted
        self._told: dict[Link, MemberStatus] = {}
        self._told_view: dict[Link, bytes] = {}

    @property
    def seeds(self) -> list[Dial]:
        """The peers that the broker was started with."""
        return [dial for dial in self._seeds if not dial.is_self and dial in self._links.dials]

    def introduce(self, link: Link, broker: int) -> None:
        self.broker_of[link] = broker
        if broker not in self.fellows:
            self.fellows[broker] = RingPeer(broker, link)
            self._greet(self.fellows[broker])

    def remove(self, link: Link) -> int | None:
        """Returns the broker that it led to."""
        self._told.pop(link, None)
        self._told_view.pop(link, None)
        broker = self.broker_of.pop(link, None)
        if broker is not None and self.fellows[broker].link is link:
            del self.fellows[broker]
            for other in [each for each, whose in self.broker_of.items() if whose == broker][:1]:
                self.introduce(other, broker)
        return broker

    def tell(self, standing: MemberStatus, view: bytes, now: float) -> None:
        for link in self._links.up:
            if view and self._told_view.get(link) != view:
                self._told_view[link] = view
                link.connection.send_control(Kind.REDIRECT, view, now)
            if self._told.get(link) != standing:
                self._told[link] = standing
                seen_as = plain_host(link.connection.path.remote[0])
                link.connection.send_control(
                    Kind.STANDING, STANDING.encode(standing._replace(seen_as=seen_as)), now
                )

    def call(self, members: Iterable[RingMember], now: float) -> None:
        """Those that have dropped out are called for a while longer, in case they restart without a peer."""
        for member in members:
            address = member.host, member.port
            dial = before = self.dial_of(member)
            # It is chosen anew, since a seed whose name has moved no longer calls the member's address.
            if member.host and member.broker not in self.fellows and not (dial and dial.link):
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

    def is_port_closed(self, member: RingMember) -> bool:
        dial = self.dial_of(member)
        return dial is not None and dial.is_port_closed

    def _hang_up(self, dial: Dial) -> None:
        if dial not in self._seeds:
            self._links.hang_up(dial)

    def _scopes(self) -> list[int]:
        """Returns the interfaces on which link-local members can be: its own, or those of its peers."""
        if own := scope_of(self._own_address):
            return [own]
        peers = [link.connection.path.remote for link in self._links.up]
        peers += [address for dial in self._seeds for address in dial.addresses]
        return sorted(set(map(scope_of, peers)) - {0})
