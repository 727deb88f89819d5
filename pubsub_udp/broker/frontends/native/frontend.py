"""Accepts our own clients from the transport's listener, and gives each a session in the core."""

from typing import Any

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.frontends.native.connection import NativeConnection
from pubsub_udp.broker.session import Session
from pubsub_udp.transport.listener import Listener, Peer
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.handshake import Rts


class NativeFrontEnd:
    def __init__(self, core: BrokerCore, listener: Listener) -> None:
        self._core = core
        self._listener = listener
        listener.validator.on_key_refused = core.context.refusals.log_bad_key
        core.status_sources.append(self._add_status)

    def admit(self, peer: Peer, rts: Rts, now: float) -> Code:
        keys = self._core.context.keys
        key = keys.by_secret[peer.secret] if keys and peer.secret else None
        session = Session(rts.name, rts.instance, None, key, rts.nice, rts.returning)
        connection = NativeConnection(self._core, session, peer, self._listener)
        admitted = self._core.sessions.connect(session, connection, now)
        if isinstance(admitted, Code):
            return admitted
        connection.session, connection.session_id, peer.handler = admitted, admitted.id, connection
        return Code.OK

    def _add_status(self, status: dict[str, Any]) -> None:
        drops, validator = self._listener.drops, self._listener.validator
        status["dropped"] |= {
            "malformed": drops.malformed,
            "stray": drops.stray,
            "wrong_key": validator.wrong_keys,
        }
        status["limits"]["handshake_rate"]["met"] += validator.over_rate
        status["limits"]["total_reassembly_bytes"]["met"] += self._listener.reassembly.closed
