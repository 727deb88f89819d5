"""Why a request cannot be carried out at this broker at present. Its client then tries again."""

from collections.abc import Sequence
from typing import Final

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.subscribing import named_topics
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Command, Request

PASSING_OBSTACLE: Final = "the ring is changing, or the store could not be written"  # and is over by now


def changes_what_is_kept(request: Request) -> bool:
    if isinstance(request, Command):
        return request.name in (control.DROP_TOPIC, control.DELETE_DURABLE)
    return not isinstance(request, control.Service | control.Unsubscribe)


def only_reads(request: Request, exchange: Exchange) -> bool:
    """Return whether the request may be answered although the store cannot be written.

    What it changes is written once the store can be. A crash before that repeats messages, and loses none.
    """
    journal = exchange.journal
    if journal is None or journal.disk.problem is None or exchange.settings.routing == "ring":
        return False
    if isinstance(request, control.Subscribe):
        return not request.durable or journal.subscribers.is_written(request.durable)
    return isinstance(request, control.Consumed)


def obstacle_to(request: Request, exchange: Exchange) -> str | None:
    return _obstacle_to_use(request, exchange) or _obstacle_to_growth(request, exchange)


def _obstacle_to_growth(request: Request, exchange: Exchange) -> str | None:
    """Return why the store has no room for the topics or the durable subscription that the request makes."""
    if exchange.journal is None:
        return None
    new: list[str | None] = []
    match request:
        case control.Creation(name=topic):
            new = [topic] if topic not in exchange.topics or exchange.journal.disk.problem else []
        case control.Advertise(topic=topic) | control.Will(topic=topic):
            new = [] if topic in exchange.topics else [topic]
        case control.Subscribe(durable=durable) if not durable or not exchange.journal.subscribers.exists(
            durable
        ):
            new = [each for each in named_topics(request, exchange) if each not in exchange.topics]
            new += [None] if durable else []
    return next(filter(None, map(exchange.obstacle_to_bookkeeping, new)), None)


def _obstacle_to_use(request: Request, exchange: Exchange) -> str | None:
    federation = exchange.federation
    match request:
        case control.Creation(name=topic) | control.Advertise(topic=topic) | control.Will(topic=topic):
            return exchange.obstacle(topic)
        case control.Subscribe():
            needs_all = request.history and not request.standing_us
            topics: Sequence[str | None] = [None] if needs_all else named_topics(request, exchange)
            return federation.obstacle_to_members(request.epoch) or _first_obstacle(topics, exchange)
        case control.Consumed():
            owned = [mark.topic for mark in request.marks if federation.owns(mark.topic)]
            return federation.obstacle_to_members(request.epoch) or _first_obstacle(owned, exchange)
        case Command(name=control.READY):
            return federation.obstacle_to_members(None)
        case Command(name=control.DROP_TOPIC):
            return exchange.obstacle(request.argument.decode(errors="replace"))
        case Command(name=control.DELETE_DURABLE):
            return exchange.obstacle(None)
        case Command(name=control.LIST_TOPICS | control.LIST_DURABLE):
            return federation.obstacle(None)
        case control.Service(name=name) | Command(name=name) if not name.startswith("$"):
            return federation.obstacle_to_members(None) or (
                None if federation.owns(name) else "the ring is changing"
            )
    return None


def _first_obstacle(topics: Sequence[str | None], exchange: Exchange) -> str | None:
    return next(filter(None, map(exchange.obstacle, topics)), None)
