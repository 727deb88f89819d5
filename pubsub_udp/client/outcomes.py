"""Turns a broker's refusal into an error that says what to do."""

from pubsub_udp.errors import NoSuchTopic, Refused, Replaced
from pubsub_udp.wire.control import Close, Code, Outcome


def explain(outcome: Outcome, topic: str) -> Refused:
    if outcome.code == Code.NO_SUCH_TOPIC:
        return NoSuchTopic(f"the topic {outcome.text or topic!r} does not exist; create it first")
    return Refused(f"the broker refused {topic!r}: {_reason(outcome.code, outcome.text)}")


def explain_close(close: Close, client: str) -> Refused:
    if close.code == Code.REPLACED:
        return Replaced(f"another client took the name {client!r}; give each client a name of its own")
    return Refused(f"the broker refused the connection: {_reason(close.code, close.text)}")


def _reason(code: int, text: str) -> str:
    name = Code(code).name.lower().replace("_", " ") if code in list(Code) else f"code {code}"
    name = "it is at a limit" if code == Code.LIMIT else name
    return f"{name} ({text!r})" if text else name
