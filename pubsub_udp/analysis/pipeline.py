"""Lists the stages of the analysis: what each groups by, and what it writes.

The analysis is a chain of group-by steps. `stages/extract.py` makes the first tables from the packets. Every
table belongs to a *grouping*, such as connections or topics, which names the columns of its key. Each stage
runs once for each key of its grouping, with the rows that all earlier stages have written under that key.

`in_process.py`, `on_spark.py` and `following/incremental.py` all run this one list. For them to agree, a
stage must declare every table that it writes, come after all that write to its grouping, and not depend on
the order of its rows."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Final, NamedTuple

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector, Written
from pubsub_udp.analysis.diagnosis.clients import examine_client
from pubsub_udp.analysis.diagnosis.verdicts import give_verdicts
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.stages import classic_tables as classic
from pubsub_udp.analysis.stages import client_tables as client
from pubsub_udp.analysis.stages import link_tables as link
from pubsub_udp.analysis.stages import message_tables as message
from pubsub_udp.analysis.stages.bindings import resolve_bindings
from pubsub_udp.analysis.stages.brokers import find_edge_hops
from pubsub_udp.analysis.stages.classic_flows import follow_classic_flow
from pubsub_udp.analysis.stages.classic_texts import match_classic_text
from pubsub_udp.analysis.stages.clocks import compare_clocks
from pubsub_udp.analysis.stages.connections import summarise_connection
from pubsub_udp.analysis.stages.datagrams import list_datagrams
from pubsub_udp.analysis.stages.deliveries import list_deliveries
from pubsub_udp.analysis.stages.hops import summarise_hop
from pubsub_udp.analysis.stages.identities import identify_clients
from pubsub_udp.analysis.stages.intervals import summarise_interval
from pubsub_udp.analysis.stages.links import finish_link
from pubsub_udp.analysis.stages.messages import follow_messages
from pubsub_udp.analysis.stages.numbering import classify_datagrams
from pubsub_udp.analysis.stages.records import replay_records
from pubsub_udp.analysis.stages.topics import summarise_publisher, summarise_stream, summarise_topic
from pubsub_udp.analysis.tables import Grouping, Table
from pubsub_udp.analysis.timeline import Timeline


class Stage(NamedTuple):
    grouping: Grouping
    function: Callable[[Group, Collector], None]
    writes: tuple[Table, ...]

    def has_work(self, absent: Collection[Table], timeline: Timeline) -> bool:
        """Return whether the stage needs to run.

        `absent` are those of the OPTIONAL_INPUTS that have no rows."""
        if self.grouping == message.INTERVALS:
            return timeline.interval_ns is not None
        return _ONLY_WITH.get(self.grouping) not in absent

    def run(self, groups: Iterable[Group]) -> Iterator[Written]:
        output = Collector()
        for group in groups:
            self.function(group, output)
            yield from output.drain_if_full()
        yield from output.drain()


def _stage(grouping: Grouping, function: Callable[[Group, Collector], None], *writes: Table) -> Stage:
    return Stage(grouping, function, writes)


EXTRACTED: Final[tuple[Table, ...]] = (
    *(link.OBSERVATIONS, link.ACKS, link.ACK_RANGES, link.REPAIRS, link.SENT_CHUNKS),
    *(link.BOUND_STREAMS, link.BOUND_RECORDS, link.BOUND_MESSAGES, link.DELAYS),
    *(link.FLOWS, link.GREETINGS, link.LISTENER_NAMES, link.CHANNEL_NAMES, link.UNNUMBERED_PACKETS),
    *(
        link.INCARNATIONS,
        link.PEERING,
        link.SEALING,
        link.CUT_OFF_CHANNEL_IDS,
        link.CARRIED,
        link.EVENT_PACKETS,
    ),
    *(message.GAPS, message.PUBLISHER_NAMES, classic.CLASSIC_PACKETS, results.SPLITS, results.TIMES),
    *(client.SIGHTINGS, client.CALLERS, client.BROKER_CONNECTIONS, client.KEEPALIVES, client.CREDITS),
    *(client.ENDED_CHANNEL_IDS, results.MESSAGE_GAPS),
)
# Most captures lack these, and Spark then need not run the stages that only they lead to.
_ONLY_WITH: Final[dict[Grouping, Table]] = {
    **dict.fromkeys((classic.CLASSIC_FLOWS, classic.CLASSIC_TEXTS), classic.CLASSIC_PACKETS),
    **dict.fromkeys((link.BROKERS, message.HOPS), link.PEERING),
}
OPTIONAL_INPUTS: Final = tuple(dict.fromkeys(_ONLY_WITH.values()))
# Most of the work is in these groupings.
BLOCKS: Final = frozenset({link.NUMBERING, link.RECORDS, message.MESSAGES})
_TO_TOPICS: Final = (
    *(message.TOPIC_SUMMARIES, message.TOPIC_LATENCIES),
    *(message.PUBLISHER_SUMMARIES, message.PUBLISHER_LATENCIES),
)

# Each stage comes after all the stages that it reads from.
STAGES: Final = (
    _stage(
        link.NUMBERING,
        classify_datagrams,
        *(link.CHUNKS, link.RESENT_DATAGRAMS, link.EXAMPLES, message.TRAFFIC),
        *(link.BLOCK_SUMMARIES, link.LOST_RUNS, link.HALF_RTTS, link.JITTERS, link.CLOCK_SIGNS),
        *(link.LOWEST_DELAYS, link.HALF_RTT_SERIES, link.CROSSINGS, link.EXTREME_CROSSINGS, client.LINK_BINS),
        link.BOUND_TRANSMISSIONS,
    ),
    _stage(link.NUMBERING, list_datagrams, results.DATAGRAMS),
    _stage(link.BINDINGS, resolve_bindings, link.RESOLVED_STREAMS, link.CARRIED, results.TRANSMISSIONS),
    _stage(
        link.RECORDS,
        replay_records,
        *(message.TRANSFERS, link.NEEDLESS_CHUNKS, link.RECEIVED_BYTES, message.GOODPUT),
        *(client.PAUSES, client.SPENDING),
    ),
    _stage(client.IDENTITIES, identify_clients, client.IDENTITY),
    _stage(
        link.CONNECTIONS,
        summarise_connection,
        *(link.PARTIAL_LINKS, link.LINK_FILES, link.EXAMPLES, link.COMPARISONS, results.CLOCK_FAULTS),
        *(message.ROUTES, message.CLOCK_OFFSETS, message.UNSEEN_DELAYS, message.STREAM_CHANNELS),
        *(link.OBSERVED_BROKERS, link.FORWARDS, results.LINK_ENDS, results.FLOW_FILES),
        *(client.CLIENT_CONNECTIONS, client.CLIENT_EVENTS, client.CLIENT_FILES, client.CLIENT_BINS),
        *(client.CREDIT_WAITS, client.BROKER_ACTIVITY),
    ),
    _stage(link.LINKS, finish_link, results.LINKS),
    _stage(link.CLOCKS, compare_clocks, results.CLOCK_RELATIONS),
    _stage(link.BROKERS, find_edge_hops, message.LAST_SEEN_HOPS),
    _stage(
        message.MESSAGES,
        follow_messages,
        *(message.OUTCOMES, message.STREAM_LATENCIES, message.INTERVAL_LATENCIES),
        *(message.STREAM_HOP_COUNTS, message.STREAM_HOP_DELAYS, message.FILTERING_CLIENTS),
        *(message.LAST_ARRIVALS, client.CLIENT_OUTCOMES, client.CLIENT_LATENCIES, client.MESSAGE_BINS),
    ),
    _stage(message.MESSAGES, list_deliveries, results.DELIVERIES),
    _stage(
        message.STREAMS,
        summarise_stream,
        *(*_TO_TOPICS, message.HOP_SUMMARIES, message.HOP_DELAYS, results.STREAMS),
        *(message.STREAM_SPANS, message.PROGRESS, client.SKIPPED),
    ),
    _stage(
        classic.CLASSIC_FLOWS,
        follow_classic_flow,
        *(classic.CLASSIC_MESSAGES, message.TRAFFIC, message.GOODPUT, results.LINKS),
    ),
    _stage(
        classic.CLASSIC_TEXTS,
        match_classic_text,
        *_TO_TOPICS,
        message.INTERVAL_LATENCIES,
        results.CLASSIC_DELIVERIES,
    ),
    _stage(message.TOPICS, summarise_topic, results.TOPICS, client.UNSENT),
    _stage(message.PUBLISHERS, summarise_publisher, results.PUBLISHERS),
    _stage(message.HOPS, summarise_hop, results.HOPS),
    _stage(message.INTERVALS, summarise_interval, results.INTERVALS),
    _stage(
        client.CLIENTS,
        examine_client,
        *(client.SYMPTOMS, client.PRESENCES, results.SUBSCRIBERS, results.EVENTS, results.TIMELINES),
    ),
    _stage(client.DIAGNOSIS, give_verdicts, results.VERDICTS),
)


def stages_for(tables: Iterable[Table]) -> list[Stage]:
    """Return, in order, the stages that it takes to make these tables."""
    wanted, needed = set(tables), list[Stage]()
    for stage in reversed(STAGES):
        read = {later.grouping for later in needed}
        if any(table in wanted or table.grouping in read for table in stage.writes):
            needed.insert(0, stage)
    return needed
