"""Lists the datagrams of one block of one link, for the table of datagrams."""

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import least
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.analysis.stages.repairs import Repairs
from pubsub_udp.analysis.stages.transit import Transit


def list_datagrams(group: Group, output: Collector) -> None:
    block = NumberBlock(group)
    transit = Transit(block)
    is_known = block.seen | block.arrived | block.lost | (np.arange(block.size) >= block.lowest)
    numbers = np.flatnonzero(is_known[:BLOCK])
    columns = {
        "connection": np.full(len(numbers), block.connection),
        "from_listener": np.full(len(numbers), block.from_listener),
        "number": numbers + block.base,
        "fate": block.fates()[numbers],
        "captured": block.seen[numbers],
        "retransmission": block.resent[numbers],
        "reordered": block.late[numbers],
        "repaired": Repairs(block, transit.left_ns).repaired[numbers],
        **block.places(numbers),
        "time_ns": block.known_ns[numbers],
        "ack_ns": least(block.size, block.acked, block.acks["prompt_ns"])[numbers],
        "raw_delay_ns": transit.delay_ns[numbers],
    }
    output.write_array(results.DATAGRAMS, (), columns)
