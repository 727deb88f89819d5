"""The order of the steps. Parcels are shuffled before each round; `evidence.py` makes the first ones."""

from collections.abc import Mapping, Sequence
from typing import Final

from pubsub_udp.analysis.parcels import Step
from pubsub_udp.analysis.steps import classic_tables, link_tables, message_tables
from pubsub_udp.analysis.steps.bindings import resolve_bindings
from pubsub_udp.analysis.steps.brokers import find_horizon
from pubsub_udp.analysis.steps.classic_flows import follow_classic_flow
from pubsub_udp.analysis.steps.classic_texts import match_classic_text
from pubsub_udp.analysis.steps.clocks import relate_clocks
from pubsub_udp.analysis.steps.connections import sum_up_connection
from pubsub_udp.analysis.steps.deliveries import list_deliveries
from pubsub_udp.analysis.steps.hops import sum_up_hop
from pubsub_udp.analysis.steps.intervals import sum_up_interval
from pubsub_udp.analysis.steps.links import finish_link
from pubsub_udp.analysis.steps.messages import follow_messages
from pubsub_udp.analysis.steps.numbering import judge_numbers
from pubsub_udp.analysis.steps.records import replay_records
from pubsub_udp.analysis.steps.topics import sum_up_publisher, sum_up_stream, sum_up_topic

Rounds = Sequence[Mapping[str, Step]]

ALL_ROUNDS: Final[Rounds] = (
    {
        link_tables.NUMBERING: judge_numbers,
        link_tables.BINDINGS: resolve_bindings,
        classic_tables.CLASSIC_FLOWS: follow_classic_flow,
    },
    {
        link_tables.RECORDS: replay_records,
        link_tables.CONNECTIONS: sum_up_connection,
        classic_tables.CLASSIC_TEXTS: match_classic_text,
    },
    {
        message_tables.MESSAGES: follow_messages,
        link_tables.LINKS: finish_link,
        link_tables.CLOCKS: relate_clocks,
        link_tables.BROKERS: find_horizon,
    },
    {message_tables.STREAMS: sum_up_stream, message_tables.INTERVALS: sum_up_interval},
    {
        message_tables.TOPICS: sum_up_topic,
        message_tables.PUBLISHERS: sum_up_publisher,
        message_tables.HOPS: sum_up_hop,
    },
)


def _only(*steps: str) -> Rounds:
    rounds = ({name: step for name, step in whole.items() if name in steps} for whole in ALL_ROUNDS)
    return [chosen for chosen in rounds if chosen]


CLOCK_ROUNDS: Final = _only(link_tables.NUMBERING, link_tables.CONNECTIONS, link_tables.CLOCKS)
# These two make up ALL_ROUNDS. The table of messages branches off between them.
LINK_ROUNDS: Final = ALL_ROUNDS[:2]
TOTAL_ROUNDS: Final = ALL_ROUNDS[2:]
DELIVERY_ROUNDS: Final[Rounds] = ({message_tables.MESSAGES: list_deliveries},)
