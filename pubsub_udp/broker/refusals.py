"""Logs the refusals that concern a key or an MQTT client, without letting a flood of them fill the log.

In each period, one source gets a few lines, so that a client that keeps trying hides no other. Each host has
a limit too, and so have all together. Each refusal is either logged, or counted in a later line.
"""

from collections import Counter
from typing import Final

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.logged_event import LoggedEvent
from pubsub_udp.broker.session import Session
from pubsub_udp.text import counted
from pubsub_udp.transport.node import Logger
from pubsub_udp.transport.sealed_handshake import key_id_of
from pubsub_udp.wire.control import Code

PERIOD: Final = 60.0
LINES_PER_SOURCE: Final = 10  # in a period; a source is a host with a key, and unknown keys count as one
LINES_PER_HOST: Final = 50
LINES_IN_ALL: Final = 300
SUMMARY_INTERVAL: Final = 10.0
REMEMBERED_REVOCATIONS: Final = 10_000


class RefusalLog:
    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._lines: Counter[tuple[str, str]] = Counter()  # in this period, by host and key
        self._lines_by_host: Counter[str] = Counter()
        self._lines_in_all = 0
        self._left_out: Counter[str] = Counter()  # by reason
        self._revoked: dict[int, str] = {}  # the names of former keys, by key id
        self._period_ends_at = self._summary_at = 0.0

    def note_revocations(self, former: Keyring, keys: Keyring) -> None:
        """Remember the names of the keys that are gone, since a handshake shows only a key's id."""
        for secret, key in former.by_secret.items():
            if secret not in keys.by_secret:
                self._revoked[key_id_of(secret)] = key.name
                if len(self._revoked) > REMEMBERED_REVOCATIONS:
                    del self._revoked[next(iter(self._revoked))]

    def log_bad_key(self, code: Code, address: str, key_id: int, client: str | None) -> None:
        """Log a caller that has proved no key. Its name is known only if its handshake is not sealed."""
        key = self._revoked.get(key_id)
        if code == Code.KEY_NEEDED:
            reason, why = "missing key", "it has no key"
        elif code == Code.KEY_UNEXPECTED:
            reason, why = "unexpected key", "it has a key, and this broker has none"
        elif key is None:
            reason, why = "unknown key", "its key is unknown"
        else:
            reason, why = "revoked key", f"the key {key!r} has been revoked"
        if self._has_room(address, key or reason, reason):
            self._write(reason, why, address, client, key, None)

    def log_denial(self, session: Session, address: str, reason: str, action: str) -> None:
        """Log a client whose key does not allow the action."""
        key = session.key_name
        if self._has_room(address, key, reason):
            self._write(reason, f"the key {key!r} may not {action}", address, session.name, key, action)

    def log_mqtt(self, address: str, client: str | None, reason: str, what: str) -> None:
        """Log why an MQTT connection was closed, or something that its client could not be told."""
        if self._has_room(address, client or reason, reason):
            text = f"the MQTT client {f'{client!r} ' if client else ''}({address}) {what}"
            self._logger.warning(
                "%s", LoggedEvent(text, "mqtt", reason=reason, client=client, address=address)
            )

    def review(self, now: float) -> None:
        if now >= self._summary_at:
            self._summary_at = now + SUMMARY_INTERVAL
            self.report_left_out()
        if now >= self._period_ends_at:
            self._period_ends_at, self._lines_in_all = now + PERIOD, 0
            self._lines.clear()
            self._lines_by_host.clear()

    def report_left_out(self) -> None:
        if count := self._left_out.total():
            reasons, self._left_out = dict(self._left_out), Counter()
            parts = ", ".join(f"{number:,} {reason}" for reason, number in reasons.items())
            text = f"left {counted(count, 'refusal')} out of the log: {parts}"
            self._logger.warning("%s", LoggedEvent(text, "refusals left out", count=count, reasons=reasons))

    def _has_room(self, address: str, key: str, reason: str) -> bool:
        """Count the refusal as a line, or as left out."""
        host = address.rpartition(":")[0]
        if (
            self._lines_in_all >= LINES_IN_ALL
            or self._lines_by_host[host] >= LINES_PER_HOST
            or self._lines[host, key] >= LINES_PER_SOURCE
        ):
            self._left_out[reason] += 1
            return False
        self._lines[host, key] += 1
        self._lines_by_host[host] += 1
        self._lines_in_all += 1
        return True

    def _write(
        self, reason: str, why: str, address: str, client: str | None, key: str | None, action: str | None
    ) -> None:
        text = f"refused {repr(client) if client else 'a caller'}: {why}" + (
            f" ({address})" if address else ""
        )
        fields = {
            "reason": reason,
            "client": client,
            "address": address or None,
            "key": key,
            "action": action,
        }
        self._logger.warning("%s", LoggedEvent(text, "refused", **fields))
