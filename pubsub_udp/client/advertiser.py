"""The advertiser remembers a client's advertisements, and sends them again on each new connection."""

from collections.abc import Callable
from typing import Final

from pubsub_udp.client.base_publisher import AnyPublisher
from pubsub_udp.client.requests import PendingRequest, Requests, RequestTarget
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_topic
from pubsub_udp.wire.control import Advertise, Code, Outcome

MAX_FILTERS: Final = 255  # per topic
STRENGTHS: Final = range(-(1 << 63), 1 << 63)


class Advertiser:
    def __init__(self, requests: Requests, publisher: AnyPublisher) -> None:
        self._requests = requests
        self._publisher = publisher
        self._advertisements: dict[str, Advertise] = {}

    def advertise(self, topic: str, where: str | None, strength: int | None, now: float) -> PendingRequest:
        """Add the filter to those that the topic has, and replace its strength."""
        check_topic(topic)
        parse_filter(where)
        if strength is not None and (type(strength) is not int or strength not in STRENGTHS):
            raise InvalidArgument(f"a strength must be a whole number of at most 64 bits, not {strength!r}")
        before = self._advertisements.get(topic, Advertise(0, topic))
        filters = tuple(dict.fromkeys((*before.filters, where or "")))
        if len(filters) > MAX_FILTERS:
            raise InvalidArgument(f"a client may advertise {MAX_FILTERS} filters on a topic")
        return self._send(Advertise(0, topic, filters, strength is not None, strength or 0), before, now)

    def unadvertise(self, topic: str, now: float) -> PendingRequest:
        check_topic(topic)
        return self._send(Advertise(0, topic), Advertise(0, topic), now)

    def attach(self, is_affected: Callable[[RequestTarget], bool], now: float) -> None:
        """Send the affected advertisements again, after a reconnection or a change of the ring."""
        for advertisement in [each for each in self._advertisements.values() if is_affected([each.topic])]:
            self._send(advertisement, advertisement, now)

    def _send(self, advertisement: Advertise, if_refused: Advertise, now: float) -> PendingRequest:
        def on_outcome(outcome: Outcome, now: float) -> None:
            if outcome.code != Code.OK and self._advertisements.get(topic) is advertisement:
                self._apply(if_refused)
            self._publisher.resume(topic)

        topic = advertisement.topic
        self._apply(advertisement)
        # Pause the topic: its data has its own channel, and must not overtake the advertisement.
        self._publisher.pause(topic)
        pending = self._requests.submit(
            lambda request, _: self._advertisements.get(topic, Advertise(0, topic))._replace(request=request),
            [topic],
            now,
            on_outcome,
        )
        pending.survives_abandonment = True
        return pending

    def _apply(self, advertisement: Advertise) -> None:
        topic = advertisement.topic
        if advertisement.filters:
            self._advertisements[topic] = advertisement
        else:
            self._advertisements.pop(topic, None)
        self._publisher.restrict(
            topic, list(map(parse_filter, advertisement.filters)), advertisement.has_strength
        )
