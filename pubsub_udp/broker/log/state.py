"""Holds the tables that all parts of the message log work on."""

from pubsub_udp.broker.context import Context
from pubsub_udp.broker.log.commits import CommitTracker
from pubsub_udp.broker.log.history import History
from pubsub_udp.broker.log.local_logs import LocalLogs
from pubsub_udp.broker.log.open_logs import OpenLogs
from pubsub_udp.broker.log.registry import SubscriptionRegistry
from pubsub_udp.broker.log.retained import RetainedMessages
from pubsub_udp.broker.log.storage import Contents, StorageQueue
from pubsub_udp.broker.topics import Topics
from pubsub_udp.transport.node import NEVER


class LogState:
    def __init__(self, context: Context, topics: Topics, contents: Contents, has_store: bool) -> None:
        self.context = context
        self.settings = context.settings
        self.topics = topics
        self.now = 0.0  # the time of the last `advance` or `review`, for callbacks and background work
        self.loaded_at = -NEVER  # All that has come from the store was published before this.
        self.history = History(self.settings.history_bytes, self.settings.total_history_bytes)
        self.storage = StorageQueue(contents.space, contents.damage)
        self.retained = RetainedMessages(context, self.storage if has_store else None)
        # These are all logs here, with a ring's replicas.
        self.logs = LocalLogs(self.settings, self.storage, self.retained)
        self.open_logs = OpenLogs(self.logs.by_topic)  # those that this broker writes
        stored_version = max((each.version for each in contents.tables.logs.values() if each), default=0)
        self.commits = CommitTracker(self.logs, self.open_logs, stored_version)
        self.registry = SubscriptionRegistry(
            context, topics.idle, self.storage, contents.subscriptions_lost_at
        )
