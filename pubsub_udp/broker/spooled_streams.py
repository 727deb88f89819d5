"""Decides when a store may forget the cursor of a spooled stream.

A goodbye does not end such a stream, since its publisher's disk may still hold messages whose confirmation
was lost. But a spool that is opened every minute leaves a stream every minute, so they cannot all stay.

A spool sends a topic's streams in order, and so a later one shows that the one before is confirmed. That
one's cursor then stays for `retention_age`, in case the spool is rolled back. This table is not stored. What
it forgets falls under the log's own limit for each topic.
"""

from collections import OrderedDict

from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.settings import BrokerSettings


class SpooledStreams:
    def __init__(self, settings: BrokerSettings, log: MessageLog) -> None:
        self._settings = settings
        self._log = log
        self._latest: OrderedDict[tuple[str, str], int] = OrderedDict()  # by topic and publisher
        self._superseded: OrderedDict[tuple[str, int], float] = OrderedDict()  # when each cursor may go

    def note(self, topic: str, publisher: str, stream: int, now: float) -> None:
        """Note that a spool has begun or resumed sending the stream."""
        if not self._log.is_persistent:
            return
        limit, superseded = self._settings.max_streams, self._superseded
        superseded.pop((topic, stream), None)
        if (before := self._latest.pop((topic, publisher), stream)) != stream:
            superseded[topic, before] = now + self._settings.retention_age
        self._latest[topic, publisher] = stream
        if len(self._latest) > limit:
            self._latest.popitem(last=False)
        while superseded and (len(superseded) > limit or next(iter(superseded.values())) <= now):
            self._log.end_stream(*superseded.popitem(last=False)[0])
