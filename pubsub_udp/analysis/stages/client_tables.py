"""Defines the tables and the groupings of the stages that follow a client across its connections.

A link between two brokers is followed like a client. Its *client* is the broker that called."""

from typing import Final, NamedTuple

from pubsub_udp.analysis import results
from pubsub_udp.analysis.stages.link_tables import CONNECTIONS
from pubsub_udp.analysis.stages.message_tables import Outcomes
from pubsub_udp.analysis.tables import ArrayTable, Grouping, PackedTable, RowTable, Runs, SumTable

BIN_NS: Final = 250_000_000

# The key is always 0. Addresses and names are fingerprints, and 0 is no name.
IDENTITIES: Final = Grouping("identities", ("capture",))
SIGHTINGS: Final = ArrayTable(
    IDENTITIES, "sightings", connection="i8", client="i8", listener="i8", first_ns="i8", last_ns="i8"
)


class Caller(NamedTuple):
    connection: int
    name: int
    instance: int


CALLERS: Final = RowTable(IDENTITIES, "callers", Caller)
BROKER_CONNECTIONS: Final = RowTable(IDENTITIES, "between_brokers", int)


class Identity(NamedTuple):
    client: int
    instance: int  # stands for one run of the client
    caller: int  # the fingerprints of the two addresses
    listener: int
    end_ns: int  # the last time at which the capture shows any traffic of either address


IDENTITY: Final = RowTable(CONNECTIONS, "identity", Identity)

# A bin holds consecutive datagrams of one link that passed within BIN_NS. One that the capture lacks is
# timed by its neighbours. An *ask* wants an ACK. A *failure* is a lost datagram, or an ask that no ACK names.
# A first time is NEVER, and a last time ALWAYS, if the bin has no such datagram.
_BIN: Final = {
    "from_listener": Runs("?"),
    **dict.fromkeys(("first_ns", "last_ns", "sent", "seen", "size", "frame", "last_frame"), "i8"),
    **dict.fromkeys(("lost", "failures", "resent", "flow", "failure_frame"), Runs("i8")),
    **dict.fromkeys(("first_seen_ns", "last_seen_ns", "first_arrival_ns", "last_arrival_ns"), "i8"),
    **dict.fromkeys(("first_failure_ns", "last_failure_ns"), Runs("i8")),
    "first_arrived_ask_ns": "i8",
    # Both come from the send stamps, and are 0 unless they are long. `held_ns` is how much longer the bin's
    # first datagram took to reach the capture point than the one before it. `idle_ns` is how long its sender
    # had sent nothing at all.
    **dict.fromkeys(("held_ns", "idle_ns"), Runs("i8")),
    "least_delay_ns": "i8",
    "most_delay_ns": "i8",
}
# Here the delays are those of `Transit`.
LINK_BINS: Final = PackedTable(CONNECTIONS, "bins", **_BIN)
CREDITS: Final = ArrayTable(
    CONNECTIONS, "credits", channel_id="i8", time_ns="i8", limit="i8", flow="i8", frame="i8"
)
# A record was first sent at `end_ns`, although it was ready long before. The record before it had been handed
# on at `start_ns`.
PAUSES: Final = ArrayTable(CONNECTIONS, "pauses", channel_id="i8", start_ns="i8", end_ns="i8", age_ns="i8")
# A channel spent `cost` of credit from `time_ns` to the end of a block of its records, at `last_ns`.
SPENDING: Final = ArrayTable(CONNECTIONS, "spending", channel_id="i8", time_ns="i8", cost="i8", last_ns="i8")
ENDED_CHANNEL_IDS: Final = RowTable(CONNECTIONS, "ended", int)
KEEPALIVES: Final = RowTable(CONNECTIONS, "keepalives", int)  # milliseconds


class Handshake(NamedTuple):
    time_ns: int
    from_listener: bool
    has_arrived: bool  # as far as later packets show


class Connection(NamedTuple):
    id: int
    identity: Identity
    client: str | None
    caller: str  # each end's name as a broker, or else its address
    listener: str
    are_brokers: bool
    incarnation: int
    keepalive_ns: int | None
    first_ns: int
    last_ns: int
    closed_ns: int | None
    since_ns: int  # From this time on, both directions have bins. It is 0 if they have from the start.
    flight_ns: int | None  # half of the lowest round trip
    is_stamped: bool
    is_one_sided: bool  # the capture lacks a direction that its ACKs tell of
    is_seen_at_client: bool
    is_seen_at_listener: bool
    payloads: tuple[int, ...]  # bytes, by from_listener
    handshakes: tuple[Handshake, ...]


class ClientEvent(NamedTuple):
    event: results.ConnectionEvent
    instance: int


class Unsent(NamedTuple):
    """Counts the messages of one topic that came after the last that a subscriber was sent."""

    messages: int
    span_ns: int  # from that one to the last of them
    last_ns: int
    rate: float  # of the topic's messages, for each nanosecond


class Skipped(NamedTuple):
    """Counts the messages of one stream that lie between two of a subscriber's channels."""

    messages: int
    time_ns: int  # at which the later channel began


CLIENTS: Final = Grouping("clients", ("client",))
CLIENT_CONNECTIONS: Final = RowTable(CLIENTS, "connections", Connection)
CLIENT_EVENTS: Final = RowTable(CLIENTS, "events", ClientEvent)
CLIENT_FILES: Final = RowTable(CLIENTS, "files", results.FlowFile)
# Here the delays are one-way delays, or NEVER. A `queue` is the part of one above the connection's lowest
# delay.
CLIENT_BINS: Final = PackedTable(
    CLIENTS, "bins", listener=Runs("i8"), least_queue_ns="i8", most_queue_ns="i8", **_BIN
)
# The broker waited for credit between these times. `frame` is that of the last CREDIT, or 0.
# An open wait never ended, and is one only if the broker had more to send.
CREDIT_WAITS: Final = ArrayTable(
    CLIENTS,
    "waits",
    listener="i8",
    start_ns="i8",
    end_ns="i8",
    age_ns="i8",
    flow="i8",
    frame="i8",
    is_open="?",
)
CLIENT_OUTCOMES: Final = RowTable(CLIENTS, "outcomes", Outcomes)
CLIENT_LATENCIES: Final = SumTable(CLIENTS, "latencies", by=("ns",), summed=("weight",))
SKIPPED: Final = RowTable(CLIENTS, "skipped", Skipped)
UNSENT: Final = RowTable(CLIENTS, "unsent", Unsent)
# This counts the messages that crossed the client's link, by the bin in which they were published.
MESSAGE_BINS: Final = SumTable(CLIENTS, "messages", by=("role", "bin"), summed=("messages", "resent"))


class Symptom(NamedTuple):
    """A symptom is what one client's traffic with one broker suggests.

    It becomes a verdict unless another explains it."""

    verdict: results.Verdict
    broker: int  # the fingerprint of its address
    harm: float  # seconds of delay, over all messages
    is_publisher: bool = False
    # A broker that did not answer had sent its last datagram at this time.
    silent_since_ns: int | None = None
    has_restarted: bool = False  # The broker came back as a new process.
    is_open: bool = False  # it had not ended when the client left, or the capture ended
    has_crashed: bool = False  # The client crashed, and came back as a new process.


class ClientBrokerPeriod(NamedTuple):
    """Describes a client's time with one broker."""

    verdict: results.Verdict  # It is a template, which `verdicts.py` completes if the client is distant.
    broker: int
    flight_ns: int | None


# The key is always 0. The tables have a few rows for each client, and four a second for each broker.
DIAGNOSIS: Final = Grouping("diagnosis", ("capture",))
SYMPTOMS: Final = RowTable(DIAGNOSIS, "symptoms", Symptom)
PRESENCES: Final = RowTable(DIAGNOSIS, "presences", ClientBrokerPeriod)
BROKER_ACTIVITY: Final = SumTable(DIAGNOSIS, "activity", by=("broker", "bin"), summed=())
