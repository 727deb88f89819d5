"""What all parts of the core share."""

from random import Random

from pubsub_udp.broker.background import BackgroundJobs
from pubsub_udp.broker.cluster import Events, Forwarder, Placement, Standalone
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.limits import Limits
from pubsub_udp.broker.refusals import RefusalLog
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.broker.trace import Trace
from pubsub_udp.transport.node import Logger


class Context:
    def __init__(self, settings: BrokerSettings, random: Random, logger: Logger) -> None:
        self.settings = settings
        self.random = random
        self.logger = logger
        self.refusals = RefusalLog(logger)
        self.keys: Keyring | None = None
        self.limits = Limits(settings)
        self.jobs = BackgroundJobs()
        self.trace = Trace()
        self.sessions: dict[str, Session] = {}  # Only `Sessions` changes this.
        self.is_accepting = True  # It turns False when the broker begins to stop.
        # A cluster puts itself in place of these when it is built around the core.
        self.events: Events = Standalone()
        self.placement: Placement = Standalone()
        self.forwarder: Forwarder = Standalone()
