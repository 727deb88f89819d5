"""Makes a topic that is created or dropped at one broker so at all."""

from collections.abc import Iterable

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.matching.names import check_classic_topic
from pubsub_udp.routing.hop import Hop, Via
from pubsub_udp.routing.router import Router
from pubsub_udp.wire.control import MAX_HISTORY
from pubsub_udp.wire.peering import TopicNews


class Catalog:
    """Of two depths of history, the later holds. A topic dropped on one side of a partition comes back."""

    def __init__(self, router: Router, exchange: Exchange) -> None:
        self._router = router
        self._exchange = exchange
        self._depths: dict[str, TopicNews] = {}  # of the topics that were given one

    def on_own_change(self, name: str, history: int | None, present: bool) -> None:
        version = 0 if history is None else min(self._news_of(name).version + 1, (1 << 64) - 1)
        self._pass_on(TopicNews(name, version, history or 0, present), None)

    def on_news(self, news: TopicNews, hop: Hop) -> None:
        check_classic_topic(news.name)
        exists = news.name in self._exchange.topics
        if not news.present and exists:
            self._exchange.remove_topic(news.name)
        elif news.present and (not exists or news > self._news_of(news.name)):
            self._exchange.put_topic(news.name, min(news.history, MAX_HISTORY) if news.version else None)
        else:
            return
        self._pass_on(news, hop)

    def tell_all(self, hops: Iterable[Hop]) -> None:
        for hop in hops:
            for name in self._exchange.topics:
                hop.update(self._news_of(name))

    def _news_of(self, name: str) -> TopicNews:
        return self._depths.get(name) or TopicNews(name, 0, 0)

    def _pass_on(self, news: TopicNews, came_from: Via) -> None:
        if news.present and news.version and news.name in self._exchange.topics:
            self._depths[news.name] = news
        else:
            self._depths.pop(news.name, None)
        for hop in self._router.tree_hops.values():
            if hop is not came_from:
                hop.update(news)
