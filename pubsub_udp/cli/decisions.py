"""Put the events of a broker's `$trace` topic into words."""

from typing import Any, Final

from pubsub_udp.text import printable

Event = dict[str, Any]

_PARTIES: Final = {"client": "of", "from": "from", "to": "to"}


def describe(event: Event) -> str:
    words = [f"{event['action']:<9}", event["what"], repr(event["topic"])]
    if "first" in event:
        first, last = event["first"], event["last"]
        words.append(f"#{first}" if first == last else f"#{first}-{last}")
    if "filter" in event:
        words.append(f"[{event['filter']}]")
    words += (f"{word} {event[key]}" for key, word in _PARTIES.items() if key in event)
    why = _bloom(event) if "bits" in event else event.get("why")
    return printable(" ".join(words) + (f": {why}" if why else ""))


def _bloom(event: Event) -> str:
    rate = f"{100 * event['false_positive_rate']:.2g}%"
    return f"{event['bits']} bits hold {' '.join(event['links'])}; false-positive rate {rate}"
