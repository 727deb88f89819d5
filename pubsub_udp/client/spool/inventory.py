"""The inventory adds streams and messages to a spool, and knows how much the spool holds.

Each opening begins new streams. A power cut can roll the spool back, and if an old stream went on, its new
messages would get indices that the broker has seen and drops as repeats.
"""

from collections.abc import Mapping
from random import Random

from pubsub_udp.client.spool.storage import STREAM_OVERHEAD, Row, SpoolContents, SpoolStorage, StoredStream
from pubsub_udp.client.spool.topic import SpooledTopic


class Inventory:
    def __init__(
        self,
        storage: SpoolStorage,
        contents: SpoolContents,
        topics: Mapping[str, SpooledTopic],
        random: Random,
    ) -> None:
        self.storage = storage
        self.topics = topics
        self.untold = contents.untold
        self.set_aside_weight = contents.set_aside_weight
        # This counts against the size limit, and includes what is set aside.
        self.weight = contents.set_aside_weight
        self._random = random
        self._last_number = max((stream.number for stream in contents.streams), default=0)

    @property
    def count(self) -> int:
        return sum(topic.count for topic in list(self.topics.values()))  # Any thread may ask.

    def add_stream(self, topic: SpooledTopic, stream: StoredStream) -> None:
        topic.add_stream(stream)
        self.weight += stream.weight + STREAM_OVERHEAD

    def begin_stream(self, topic: SpooledTopic, publisher: str, boot: int) -> StoredStream:
        self._last_number += 1
        salt = self._random.getrandbits(63)
        stream = topic.current = StoredStream(self._last_number, topic.topic, publisher, salt, boot)
        self.storage.save_stream(stream)
        self.add_stream(topic, stream)
        return stream

    def remove_if_finished(self, topic: SpooledTopic, stream: StoredStream) -> bool:
        if stream.count or stream is topic.current:
            return False
        del topic.streams[stream.number]
        self.weight -= STREAM_OVERHEAD
        self.storage.remove_stream(stream)
        return True

    def append(self, topic: SpooledTopic, stream: StoredStream, row: Row) -> None:
        """Write the row. If it is for all subscribers, it reports what the topic has lost before it."""
        if (row.recipient or topic.has_holes) and not stream.has_holes:
            stream.has_holes = True
            self.storage.save_stream(stream)
        if topic.topic in self.untold and not row.recipient:
            untold = dict(self.untold)
            row.dropped = untold.pop(topic.topic)
            self.storage.add(stream, row, untold)
            self.untold = untold
        else:
            self.storage.add(stream, row)
        topic.note_added(stream, row.weight, row.time)
        self.weight += row.weight
