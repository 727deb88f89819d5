"""What counts as an incident."""

from typing import Final

from pubsub_udp.capture.frames import SECOND_NS

LOSS_SHARE: Final = 0.02
LOSS_DATAGRAMS: Final = 10
QUEUE_NS: Final = 100_000_000  # above the floor
DISTANCE_NS: Final = 100_000_000  # one way, beyond the other clients' median
# Of a queue, an outage or a stall. A capture shows only what happened to its datagrams, and so a little less.
SHORTEST_NS: Final = 850_000_000
LONE_SILENCE_NS: Final = 1_200_000_000  # on one link, which is quiet for up to a heartbeat's second anyway
CREDIT_WAIT_NS: Final = 200_000_000  # in all
OVERDUE: Final = 2.2  # keep-alives without a heartbeat
AFTERMATH_NS: Final = 2 * SECOND_NS  # in which trouble is taken to follow from an incident
