"""One run of one client, as the core's tables know it. A session outlives its connections."""

from math import inf

from pubsub_udp.broker.keys import Key
from pubsub_udp.broker.limits import Quota
from pubsub_udp.broker.open_requests import OpenRequests
from pubsub_udp.broker.sink import ClientConnection, Sink
from pubsub_udp.wire.control import Code, Will


class Session:
    """A front end makes one for each client.

    A session that is only given a `sink` can publish and subscribe. One that `Sessions.connect` has admitted
    also holds its name, shows in the status, and can get addressed messages and serve commands.
    """

    def __init__(
        self,
        name: str,
        instance: int,
        sink: Sink | None = None,
        key: Key | None = None,
        nice: int = 0,
        is_returning: bool = False,
    ) -> None:
        self.name = name
        self.sink = sink
        self.key = key  # A broker with keys refuses a session without one.
        self.instance = instance  # This is a random number for each run of a client.
        self.nice = nice
        self.is_returning = is_returning  # It had a session before, which this broker does not know.
        self.id = 0
        self.connection: ClientConnection | None = None
        self.connected_at = 0.0
        self.quota = Quota()
        self.will: Will | None = None
        self.open_requests = OpenRequests()
        self.is_persistent = False  # Its subscriptions outlast it, until its front end removes them.
        self.is_announced_away = False
        self.end_reason = ""  # This is set as the session ends.
        # In a ring, a name's former owner still announces the client if it goes silent by this time.
        self.watched_until = -inf
        self._last_away_at = 0.0
        self._last_heard = 0.0
        self._last_address = ""

    @property
    def key_name(self) -> str:
        return self.key.name if self.key else ""

    @property
    def away_at(self) -> float:
        return self.connection.away_at if self.connection else self._last_away_at

    @property
    def last_heard(self) -> float:
        return self.connection.last_heard if self.connection else self._last_heard

    @property
    def address(self) -> str:
        return self.connection.address if self.connection else self._last_address

    def may_see(self, topic: str) -> bool:
        return self.key is None or self.key.may_see(topic)

    def may_manage(self, key_name: str | None) -> bool:
        """Return whether the client may see and delete what that key has made."""
        return self.key is None or self.key.admin or key_name == self.key.name

    def attach(self, connection: ClientConnection) -> None:
        self.sink = self.connection = connection
        self.connected_at = connection.opened_at

    def close(self, code: Code, now: float) -> None:
        if self.connection:
            self.connection.close(code, now)

    def detach(self) -> None:
        if self.connection:
            self._last_away_at, self._last_address = self.away_at, self.address
            self._last_heard = self.last_heard
            self.connection.on_detached()
        self.sink = self.connection = None
