"""The order of the steps. Parcels are shuffled before each round; `evidence.py` makes the first ones."""

from collections.abc import Mapping, Sequence
from typing import Final

from pubsub_udp.analysis.parcels import Step
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.classic_flows import follow_classic_flow
from pubsub_udp.analysis.steps.classic_texts import match_classic_text
from pubsub_udp.analysis.steps.connections import sum_up_connection
from pubsub_udp.analysis.steps.numbering import judge_numbers
from pubsub_udp.analysis.steps.records import replay_records
from pubsub_udp.analysis.steps.topics import sum_up_stream, sum_up_topic

Rounds = Sequence[Mapping[str, Step]]

_DATAGRAMS: Final = {tables.NUMBERING: judge_numbers, tables.CLASSIC_FLOWS: follow_classic_flow}
_CONNECTIONS: Final = {tables.CONNECTIONS: sum_up_connection}

LINK_ROUNDS: Final[Rounds] = (_DATAGRAMS, _CONNECTIONS)
ALL_ROUNDS: Final[Rounds] = (
    _DATAGRAMS,
    {tables.RECORDS: replay_records, tables.CLASSIC_TEXTS: match_classic_text},
    _CONNECTIONS,
    {tables.STREAMS: sum_up_stream},
    {tables.TOPICS: sum_up_topic},
)
