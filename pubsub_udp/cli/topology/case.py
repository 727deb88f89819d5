"""A case describes a network, its clients and publications, and perhaps the expected answers."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

from msgspec import Struct

from pubsub_udp.cluster.tree.router import MODELS
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_name, check_topic
from pubsub_udp.wire.attributes import encode_attributes

MAX_BROKERS: Final = 50  # The brokers share one thread, and each that joins or leaves makes work for all.

Rows = dict[str, list[tuple[str, str]]]  # for each broker: whose filter, and the next hop


class Party(Struct, forbid_unknown_fields=True):
    at: str
    filter: str | None = None


class Publication(Struct, forbid_unknown_fields=True):
    by: str
    attributes: dict[str, Any] = {}
    received_by: list[str] | None = None
    hops: list[str] | None = None
    refused: bool | None = None


class Case(Struct, forbid_unknown_fields=True):
    links: list[tuple[str, str]]
    name: str = ""
    about: str | list[str] = ""
    topic: str = "demo"
    routing: str = "advertise"
    rendezvous: str = ""
    covering: bool | list[bool] = True  # A list has the settings under which the answers hold.
    publishers: dict[str, Party] = {}
    subscribers: dict[str, Party] = {}
    publications: list[Publication] = []
    advertisements: Rows | None = None
    subscriptions: Rows | None = None
    bloom_links: list[str] | None = None

    @property
    def brokers(self) -> list[str]:
        return list(dict.fromkeys(name for link in self.links for name in link))

    @property
    def clients(self) -> dict[str, Party]:
        return self.publishers | self.subscribers

    @property
    def coverings(self) -> list[bool]:
        return self.covering if isinstance(self.covering, list) else [self.covering]

    def neighbours(self, broker: str) -> list[str]:
        return list(dict.fromkeys(b if a == broker else a for a, b in self.links if broker in (a, b)))


def check_case(case: Case) -> None:
    """Raise InvalidArgument for a faulty case, and name the key that is at fault."""
    if case.routing not in MODELS:
        raise InvalidArgument(f"routing must be one of {', '.join(MODELS)}, not {case.routing!r}")
    check_topic(case.topic)
    if not case.coverings:
        raise InvalidArgument("covering: give true, false, or a list of those")
    with _under("links"):
        _check_links(case)
    with _under("rendezvous"):
        _check_known(filter(None, [case.rendezvous]), case.brokers, "brokers")
    for key, parties in (("publishers", case.publishers), ("subscribers", case.subscribers)):
        for name, party in parties.items():
            with _under(f"{key}.{name}"):
                _check_party(case, name, party)
    for position, publication in enumerate(case.publications):
        with _under(f"publications[{position}]"):
            _check_known([publication.by], case.publishers, "publishers")
            _check_known(publication.received_by or (), case.subscribers, "subscribers")
            _check_hops(publication.hops or (), case.brokers, case.brokers)
            encode_attributes(publication.attributes)
    with _under("bloom_links"):
        _check_hops(case.bloom_links or (), case.brokers, [*case.brokers, *case.subscribers])
    for key, rows, role, owners in (
        ("advertisements", case.advertisements or {}, "publishers", case.publishers),
        ("subscriptions", case.subscriptions or {}, "subscribers", case.subscribers),
    ):
        with _under(key):
            _check_known(rows, case.brokers, "brokers")
            _check_known((who for each in rows.values() for who, _ in each), owners, role)


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{key}: {error}") from None


def _check_links(case: Case) -> None:
    brokers = case.brokers
    for one, other in case.links:
        if one == other:
            raise InvalidArgument(f"{one!r} is linked to itself")
    if not 2 <= len(brokers) <= MAX_BROKERS:
        raise InvalidArgument(f"they must join 2 to {MAX_BROKERS} brokers, not {len(brokers)}")
    reached = brokers[:1]
    for broker in reached:
        check_name(broker, "broker name")
        reached += [each for each in case.neighbours(broker) if each not in reached]
    if apart := [broker for broker in brokers if broker not in reached]:
        raise InvalidArgument(f"none leads from {brokers[0]!r} to {apart[0]!r}")


def _check_hops(hops: Iterable[str], sources: Sequence[str], targets: Sequence[str]) -> None:
    """Refuse a hop that is misspelt, which would otherwise pass for a wrong prediction."""
    possible = {f"{source}>{target}" for source in sources for target in targets}
    for hop in hops:
        if hop not in possible:
            raise InvalidArgument(f"{hop!r} is no hop; write two names as in '{sources[0]}>{sources[1]}'")


def _check_party(case: Case, name: str, party: Party) -> None:
    check_name(name, "client name")
    _check_known([party.at], case.brokers, "brokers")
    parse_filter(party.filter)
    if name in case.brokers:
        raise InvalidArgument("a broker has this name too, so the tables would be unclear")
    if party.at != case.clients[name].at:
        raise InvalidArgument("one client cannot be at two brokers")


def _check_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            raise InvalidArgument(
                f"{name!r} is not one of the {what} ({', '.join(known) or 'there are none'})"
            )
