"""Translates the core's refusals into MQTT's reason codes."""

from typing import Final

from pubsub_udp.wire.control import Code
from pubsub_udp.wire.mqtt.reasons import Reason

_REASONS: Final = {
    Code.REPLACED: Reason.SESSION_TAKEN_OVER,
    Code.LIMIT: Reason.QUOTA_EXCEEDED,
    Code.DENIED: Reason.NOT_AUTHORIZED,
    Code.KEY_NEEDED: Reason.NOT_AUTHORIZED,
    Code.WRONG_KEY: Reason.NOT_AUTHORIZED,
}
_ENDINGS: Final = {
    Code.REPLACED: (Reason.SESSION_TAKEN_OVER, "another connection has taken its client identifier"),
    Code.EVICTED: (Reason.ADMINISTRATIVE_ACTION, "the operator has evicted it"),
    Code.UNAVAILABLE: (Reason.ADMINISTRATIVE_ACTION, "its key or a subscription has changed; connect again"),
    Code.SHUTTING_DOWN: (Reason.SERVER_SHUTTING_DOWN, "the broker is stopping"),
    Code.WRONG_KEY: (Reason.NOT_AUTHORIZED, "its key has been revoked"),
    Code.DENIED: (Reason.NOT_AUTHORIZED, "its key may not use this client identifier"),
    Code.LIMIT: (Reason.QUOTA_EXCEEDED, "the broker is at a limit, such as max_clients"),
}


def reason_for(code: Code, if_invalid: Reason) -> Reason:
    """Return the reason code for a refused request.

    `if_invalid` is the one for a name that cannot be used.
    """
    if code in (Code.INVALID, Code.NO_SUCH_TOPIC):
        return if_invalid
    return _REASONS.get(code, Reason.IMPLEMENTATION_SPECIFIC_ERROR)


def ending_for(code: Code) -> tuple[Reason, str]:
    """Return the reason code and the text for a connection that the core refuses or ends."""
    return _ENDINGS.get(code, (Reason.UNSPECIFIED_ERROR, "the broker has ended its session"))
