"""The tables that all parts of the message log work on."""

from collections.abc import Callable

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.log.commits import CommitTracker
from pubsub_udp.broker.log.history import History
from pubsub_udp.broker.log.local_logs import LocalLogs
from pubsub_udp.broker.log.owned_logs import OwnedLogs
from pubsub_udp.broker.log.storage import Contents, StorageQueue
from pubsub_udp.broker.topics import Topics


class LogState:
    def __init__(
        self,
        context: Context,
        topics: Topics,
        contents: Contents,
        on_kept: Callable[[str, int, Batch | None, float], None],
    ) -> None:
        settings = context.settings
        self.context = context
        self.topics = topics
        self.history = History(settings.history_bytes, settings.total_history_bytes)
        self.disk = StorageQueue(contents.space)
        self.disk.damage += contents.damage
        self.logs = LocalLogs(settings, self.disk, contents)
        self.commits = CommitTracker(self.logs, on_kept)
        self.owned = OwnedLogs(self.logs.by_topic, self.touch)
        self.touched: dict[str, None] = {}  # The committed offsets or the start of these may have to move.

    def touch(self, topic: str) -> None:
        self.touched[topic] = None
