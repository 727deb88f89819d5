"""These functions turn a broker's refusal into an error that says what to do."""

from pubsub_udp.errors import (
    Evicted,
    NoServer,
    NoSuchTopic,
    NotPermitted,
    PubSubError,
    Refused,
    Replaced,
    RequestFailed,
    WrongKey,
)
from pubsub_udp.wire.control import PEER_PREFIX, Close, Code, Outcome
from pubsub_udp.wire.reasons import refusal_text


def explain(outcome: Outcome, subject: str) -> PubSubError:
    """Return the error for a refusal.

    `subject` is the topic, command or client that the request was about.
    """
    match outcome.code:
        case Code.NO_SUCH_TOPIC:
            return NoSuchTopic(f"the topic {outcome.text or subject!r} does not exist; create it first")
        case Code.NO_SUCH_CLIENT if outcome.text:
            absent = f"no client named {outcome.text!r} is subscribed to {subject!r}"
            return Refused(f"{absent}, unless as a member of a group, which cannot be addressed")
        case Code.NO_SUCH_CLIENT if subject.startswith(PEER_PREFIX):
            peer = subject.removeprefix(PEER_PREFIX)
            return Refused(f"no peer named {peer!r} is cut off; `pubsub-udp status` lists those that are")
        case Code.NO_SUCH_CLIENT:
            return Refused(f"there is no client named {subject!r}; `pubsub-udp status` lists them")
        case Code.NOT_SUBSCRIBED:
            return Refused(
                f"there is no durable subscription {subject!r}; `pubsub-udp durable list` lists them"
            )
        case Code.DENIED:
            return NotPermitted(f"{outcome.text}; its rights are in the broker's --key-file")
        case Code.NO_SERVER:
            return NoServer(f"nobody serves {subject!r}; start a server with `pubsub-udp serve`")
        case Code.UNAVAILABLE:
            return Refused(f"the broker refused {subject!r}: {outcome.text}")
        case Code.FAILED:
            return RequestFailed(f"the request {subject!r} failed: {outcome.text}")
    return Refused(f"the broker refused {subject!r}: {_reason(outcome.code, outcome.text)}")


def explain_close(close: Close, client: str) -> Refused:
    if close.code == Code.REPLACED:
        return Replaced(f"another client took the name {client!r}; give each client a name of its own")
    if close.code == Code.EVICTED:
        return Evicted(f"the client {client!r} was evicted from the broker")
    if close.code == Code.DENIED:
        return NotPermitted(
            f"this key may not go by the name {client!r}, or another key has it; choose another --name"
        )
    if close.code in (Code.KEY_NEEDED, Code.WRONG_KEY, Code.KEY_UNEXPECTED):
        return WrongKey(f"the broker refused the connection: {refusal_text(close.code)}")
    if close.code == Code.LIMIT and not close.text:
        return Refused("the broker refused the connection: it is at a limit, max_clients or handshake_rate")
    return Refused(f"the broker refused the connection: {_reason(close.code, close.text)}")


def _reason(code: int, text: str) -> str:
    name = refusal_text(code)
    return f"{name} ({text!r})" if text else name
