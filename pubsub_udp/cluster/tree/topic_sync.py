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
    """Of two depths of history, the later holds. A topic dropped on one side of a partition returns.

    A broker removes an idle topic at once, and tells the others. One that still needs the topic answers
    by announcing it again, so it exists everywhere for as long as it is in use anywhere.
    """

    def __init__(self, router: Router, core: BrokerCore) -> None:
        self._router = router
        self._core = core
        self._depths: dict[str, TopicUpdate] = {}  # Only topics with a depth of their own are here.
        self._has_new_tree = False

    def on_own_change(self, name: str, history: int | None, state: TopicState) -> None:
        version = 0 if history is None else min(self._update_for(name).version + 1, (1 << 64) - 1)
        self._announce(TopicUpdate(name, version, history or 0, state), None)

    def on_update(self, update: TopicUpdate, hop: Hop) -> None:
        check_classic_topic(update.name)
        if update.present == TopicState.DROPPED:
            if update.name in self._core.topics.by_name:
                self._core.drop_topic(update.name)
            self._announce(update, hop)
        elif update.present in (TopicState.EXPIRED, TopicState.EVICTED):
            self._on_removal(update, hop)
        elif update.present == TopicState.IN_USE:
            self._core.topics.idle.on_used_elsewhere(update.name)
            self._pass_on(update, hop)
        elif self._is_new(update):
            history = min(update.history, MAX_HISTORY) if update.version else None
            self._core.topics.learn(update.name, history, origin_of(update.present))
            self._announce(update, hop)

    def on_epoch(self, joined: Iterable[Hop]) -> None:
        self._has_new_tree = True
        for hop in joined:
            for name in self._core.topics.by_name:
                hop.update(self._update_for(name))

    def on_ready(self) -> None:
        """Time all idle topics here, now that those of the brokers that have joined are known."""
        if self._has_new_tree:
            self._has_new_tree = False
            self._core.topics.idle.take_over_expiry()

    def _on_removal(self, update: TopicUpdate, hop: Hop) -> None:
        idle, name = self._core.topics.idle, update.name
        if name in self._core.topics.by_name:
            if not (idle.may_expire if update.present == TopicState.EXPIRED else idle.may_evict)(name):
                hop.update(self._update_for(name))
                hop.update(TopicUpdate(name, 0, 0, TopicState.IN_USE))
                return
            self._core.topics.remove(name)
        self._pass_on(update, hop)

    def _is_new(self, update: TopicUpdate) -> bool:
        if update.name not in self._core.topics.by_name:
            return True
        known = self._update_for(update.name)
        is_later = (update.version, update.history) > (known.version, known.history)
        return is_later or origin_of(update.present) < known.present

    def _update_for(self, name: str) -> TopicUpdate:
        return self._depths.get(name) or TopicUpdate(name, 0, 0, self._core.topics.get(name).origin)

    def _announce(self, update: TopicUpdate, came_from: Ingress) -> None:
        if update.present and update.version and update.name in self._core.topics.by_name:
            self._depths[update.name] = update
        else:
            self._depths.pop(update.name, None)
        self._pass_on(update, came_from)

    def _pass_on(self, update: TopicUpdate, came_from: Ingress) -> None:
        for hop in self._router.tree_hops.values():
            if hop is not came_from:
                hop.update(update)
