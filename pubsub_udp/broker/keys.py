"""Keys, each of which says what the clients that hold it may do."""

import hmac
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.covering import pattern_covers, pattern_matches
from pubsub_udp.matching.names import check_name, check_pattern
from pubsub_udp.transport.sealed_handshake import SECRET_SIZE, key_id_of


def _named(allowed: Iterable[str], name: str) -> bool:
    return any(name.startswith(each[:-1]) if each.endswith("*") else name == each for each in allowed)


@dataclass(frozen=True, kw_only=True)
class Key:
    """`publish` and `subscribe` hold topic patterns. In the other lists a final * stands for any ending."""

    name: str
    secret: bytes = field(repr=False)
    publish: tuple[str, ...] = ()
    subscribe: tuple[str, ...] = ()
    serve: tuple[str, ...] = ()
    call: tuple[str, ...] = ()
    names: tuple[str, ...] = ("*",)  # Its clients may go by these names.
    admin: bool = False
    peer: bool = False

    def __post_init__(self) -> None:
        check_name(self.name, "key name")
        if len(self.secret) != SECRET_SIZE:
            raise InvalidArgument(
                f"a secret has {SECRET_SIZE} bytes, not {len(self.secret)}; was it cut short?"
            )
        for pattern in (*self.publish, *self.subscribe):
            check_pattern(pattern)
        for name in (*self.serve, *self.call, *self.names):
            if "*" in name[:-1]:
                raise InvalidArgument(f"in {name!r}, a * can only stand at the end")

    @property
    def mqtt_password(self) -> str:
        """Derive a password from the secret. It is a keyed hash, so a stolen one unseals no traffic."""
        return hmac.digest(self.secret, b"pubsub-udp MQTT password", "sha256")[:16].hex()

    def may_publish(self, topic: str) -> bool:
        return any(pattern_matches(pattern, topic) for pattern in self.publish)

    def may_subscribe(self, pattern: str) -> bool:
        if self.admin and pattern.startswith("$"):
            return True
        return any(pattern_covers(allowed, pattern) for allowed in self.subscribe)

    def may_see(self, topic: str) -> bool:
        return (
            self.admin
            or self.may_publish(topic)
            or any(pattern_matches(each, topic) for each in self.subscribe)
        )

    def may_serve(self, command: str) -> bool:
        return _named(self.serve, command)

    def may_call(self, command: str) -> bool:
        return _named(self.call, command)

    def lists(self, client: str) -> bool:
        """Return whether the key lists that name by more than a bare *."""
        return _named((each for each in self.names if each != "*"), client)


class Keyring:
    def __init__(self, keys: Sequence[Key]) -> None:
        self.by_secret = {key.secret: key for key in keys}
        self.by_name = {key.name: key for key in keys}
        self._listed = {each for key in keys for each in key.names} - {"*"}
        self.secrets: dict[int, list[bytes]] = {}
        for key in keys:
            self.secrets.setdefault(key_id_of(key.secret), []).append(key.secret)
        for key in keys:
            if self.by_name[key.name] is not key:
                raise InvalidArgument(f"two keys are named {key.name!r}")
            if (other := self.by_secret[key.secret]) is not key:
                raise InvalidArgument(f"the keys {key.name!r} and {other.name!r} have the same secret")

    def may_go_by(self, key: Key, client: str) -> bool:
        """Return whether the key may use the name. A bare * covers only names that no other key claims."""
        if self.by_name.get(client, key) is not key:
            return False
        if key.lists(client):
            return True
        spellings = [client, *(client[:end] + "*" for end in range(1, len(client) + 1))]
        return "*" in key.names and (client == key.name or self._listed.isdisjoint(spellings))

    @property
    def for_calling_peers(self) -> Key | None:
        return next((key for key in self.by_name.values() if key.peer), None)
