"""Defines what counts as an incident."""

from typing import Final

from pubsub_udp.capture.frames import SECOND_NS

LOSS_SHARE: Final = 0.02
LOSS_DATAGRAMS: Final = 10
QUEUE_NS: Final = 100_000_000  # above the link's lowest delay
DISTANCE_NS: Final = 100_000_000  # one way, beyond the other clients' median
# A queue, an outage or a stall must last this long. A capture shows only what happened to its datagrams, so
# an incident looks a little shorter than it was.
SHORTEST_NS: Final = 850_000_000
# A silence on one link must be longer, since heartbeats are up to a second apart anyway.
LONE_SILENCE_NS: Final = 1_200_000_000
CREDIT_WAIT_NS: Final = 200_000_000  # summed over an incident's waits
OVERDUE: Final = 2.2  # A heartbeat is overdue after this many keep-alive intervals.
AFTERMATH_NS: Final = 2 * SECOND_NS  # Trouble this soon after an incident is taken to follow from it.
