"""Makes a topic that is created or dropped at one broker so at all."""

from collections.abc import Iterable

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.matching.names import check_classic_topic
from pubsub_udp.wire.control import MAX_HISTORY
from pubsub_udp.wire.peering import TopicUpdate
from pubsub_udp.wire.topic_state import TopicState, origin_of


class TopicSync:
    """Of two depths of history, the later holds. A topic dropped on one side of a partition comes back.

    A broker removes an idle topic at once, and tells the others. One that still needs the topic objects
    by announcing it again, so it exists everywhere for as long as it is in use anywhere.
    """

    def __init__(self, router: Router, core: BrokerCore) -> None:
        self._router = router
        self._core = core
        self._depths: dict[str, TopicUpdate] = {}  # of the topics that were given one
        self._has_new_tree = False

    def on_own_change(self, name: str, history: int | None, state: TopicState) -> None:
        version = 0 if history is None else min(self._news_of(name).version + 1, (1 << 64) - 1)
        self._announce(TopicUpdate(name, version, history or 0, state), None)

    def on_news(self, news: TopicUpdate, hop: Hop) -> None:
        check_classic_topic(news.name)
        if news.present == TopicState.DROPPED:
            if news.name in self._core.topics.by_name:
                self._core.drop_topic(news.name)
            self._announce(news, hop)
        elif news.present in (TopicState.EXPIRED, TopicState.EVICTED):
            self._on_removal(news, hop)
        elif news.present == TopicState.IN_USE:
            self._core.topics.idle.on_used_elsewhere(news.name)
            self._pass_on(news, hop)
        elif self._is_new(news):
            history = min(news.history, MAX_HISTORY) if news.version else None
            self._core.topics.learn(news.name, history, origin_of(news.present))
            self._announce(news, hop)

    def on_epoch(self, joined: Iterable[Hop]) -> None:
        self._has_new_tree = True
        for hop in joined:
            for name in self._core.topics.by_name:
                hop.update(self._news_of(name))

    def on_ready(self) -> None:
        """By now the topics of the brokers that have joined are known here."""
        if self._has_new_tree:
            self._has_new_tree = False
            self._core.topics.idle.take_over_expiry()

    def _on_removal(self, news: TopicUpdate, hop: Hop) -> None:
        idle, name = self._core.topics.idle, news.name
        if name in self._core.topics.by_name:
            if not (idle.may_expire if news.present == TopicState.EXPIRED else idle.may_evict)(name):
                hop.update(self._news_of(name))
                hop.update(TopicUpdate(name, 0, 0, TopicState.IN_USE))
                return
            self._core.topics.remove(name)
        self._pass_on(news, hop)

    def _is_new(self, news: TopicUpdate) -> bool:
        if news.name not in self._core.topics.by_name:
            return True
        known = self._news_of(news.name)
        is_later = (news.version, news.history) > (known.version, known.history)
        return is_later or origin_of(news.present) < known.present

    def _news_of(self, name: str) -> TopicUpdate:
        return self._depths.get(name) or TopicUpdate(name, 0, 0, self._core.topics.get(name).origin)

    def _announce(self, news: TopicUpdate, came_from: Ingress) -> None:
        if news.present and news.version and news.name in self._core.topics.by_name:
            self._depths[news.name] = news
        else:
            self._depths.pop(news.name, None)
        self._pass_on(news, came_from)

    def _pass_on(self, news: TopicUpdate, came_from: Ingress) -> None:
        for hop in self._router.tree_hops.values():
            if hop is not came_from:
                hop.update(news)
