"""These types describe a system: its brokers, links and clients, and the faults that it must bear."""

from dataclasses import dataclass, field
from typing import Any, Final, Literal

Form = Literal["compiled", "plain", "released"]
FaultKind = Literal["kill", "stop", "cut", "long cut"]

GRACE: Final = 40  # Only a long cut outlasts this grace period.
KEEP: Final = 60


@dataclass(frozen=True)
class Broker:
    name: str
    peers: tuple[str, ...] = ()  # These name brokers, or links that lead to them.
    form: Form = "compiled"
    has_mqtt: bool = False
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Link:
    """A link is a `pubsub-udp relay` in front of a broker."""

    name: str
    broker: str
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Client:
    name: str
    api: Literal["trio", "asyncio", "blocking", "mqtt"]
    at: str  # This names a broker or a link.
    rate: float = 0  # It publishes so many messages a second.
    subscribe: dict[str, Any] | None = None  # These are keywords of `subscribe`; None means no subscription.
    connect: dict[str, Any] = field(default_factory=dict)  # These are keywords of `connect`.
    form: Form = "compiled"
    has_spool: bool = False
    qos: int = 2  # Native clients are exactly once, as MQTT's are at QoS 2.
    is_visitor: bool = False  # Its process opens one short-lived client after another.
    since: float = 0  # Each visit's subscription starts so many seconds in the past.
    may_have_gaps: bool = False  # A killed broker or a long cut excuses a gap.

    @property
    def group(self) -> str | None:
        return (self.subscribe or {}).get("group")


@dataclass(frozen=True)
class System:
    name: str
    routing: str
    brokers: tuple[Broker, ...]
    links: tuple[Link, ...]
    clients: tuple[Client, ...]
    # The faults of one list come one at a time, and those of different lists overlap.
    faults: tuple[tuple[tuple[FaultKind, str], ...], ...]
    has_stores: bool = False
    has_keys: bool = False

    @property
    def survivors(self) -> list[str]:
        """Return the brokers and clients that are never killed, in which a leak would show.

        Those of the first release are left out, since their memory says nothing of the present code.
        """
        killed = {name for faults in self.faults for kind, name in faults if kind == "kill"}
        nodes: list[Broker | Client] = [*self.brokers, *self.clients]
        return [each.name for each in nodes if each.name not in killed and each.form != "released"]
