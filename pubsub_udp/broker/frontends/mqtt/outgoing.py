"""Opens a batch or a gap from one of the core's queues, and encodes its messages as PUBLISH packets."""

import json
from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item
from pubsub_udp.broker.frontends.mqtt.connection import MqttConnection
from pubsub_udp.broker.frontends.mqtt.messages import properties_of
from pubsub_udp.broker.frontends.mqtt.state import FilterRecord
from pubsub_udp.broker.frontends.mqtt.subscriptions import GAPS_TOPIC
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import Contents, decode_batch
from pubsub_udp.wire.mqtt.packets import DUP, FIRST_BYTE, PACKET, PUBLISH, QOS_SHIFT, V5, PacketType, Publish
from pubsub_udp.wire.mqtt.properties import Property, encode_property

MAX_TOPIC_ALIASES: Final = 1024
LONGEST_EXPIRY: Final = 0xFFFF_FFFF
_PUBLISH: Final = FIRST_BYTE[PacketType.PUBLISH]


class Outgoing:
    """This is an item of a queue on its way to the client. It is done when all of it is acknowledged."""

    def __init__(self, queue: DeliveryQueue | None, item: Item | None) -> None:
        self.queue = queue  # It is None for a notice of the front end's own, and once it is withdrawn.
        self.item = item
        self.subscription = queue.subscription if queue else 0
        self.topic = queue.topic if queue else ""
        self.contents = Contents(())
        self.position = 0  # So many messages have been sent or skipped.
        self.unacknowledged = 0
        self.stream = 0  # as in `InFlight`
        self.first = 0
        self.qos = 0
        self.retain = False
        self.identifiers = b""  # the properties that name its subscriptions
        self.expires_at = NEVER  # for its first message
        self.is_shared = False
        # Overlapping subscriptions share one copy. The leader is sent, and its followers are done when it is.
        self.followers: Sequence[Outgoing] = ()
        self.leader: Outgoing | None = None
        self.skipped: Counter[str] | None = None  # messages that cannot be sent, by reason

    @property
    def is_done(self) -> bool:
        if self.leader:
            return self.leader.is_done
        return self.position >= len(self.contents.payloads) and not self.unacknowledged

    def open_batch(self, batch: Batch, subscriptions: Sequence[FilterRecord]) -> None:
        """Send the batch once for all these subscriptions, with the highest QoS among them."""
        head, self.contents = batch.head, decode_batch(batch.body)[1]
        handling, self.first = head.handling, head.first
        stream = ~(head.stream >> 1) if handling.is_retained_copy else head.stream  # Both fit 64 bits.
        self.stream = 0 if self.is_shared else stream
        self.retain = handling.is_retained_copy
        for each in subscriptions:
            self.qos = max(self.qos, min(handling.qos, each.options.qos))
            self.retain |= handling.retain and each.options.retain_as_published
            self._name(each)
        if handling.ttl_us is not None:
            self.expires_at = batch.born + handling.ttl_us / 1e6

    def open_gap(self, subscription: FilterRecord, publisher: str, reason: str, count: int | None) -> None:
        facts = {"topic": self.topic, "publisher": publisher or None, "reason": reason, "count": count}
        self.contents = Contents([json.dumps(facts, ensure_ascii=False).encode()])
        self.topic, self.qos = GAPS_TOPIC, subscription.options.qos
        self._name(subscription)

    def time_left(self, now: float) -> float:
        """Return how long the message at `position` has to live."""
        delays_us = self.contents.delays_us
        return self.expires_at + (delays_us[self.position] / 1e6 if delays_us else 0.0) - now

    def skip(self, reason: str) -> None:
        self.skipped = self.skipped or Counter()
        self.skipped[reason] += 1

    def _name(self, subscription: FilterRecord) -> None:
        if subscription.identifier:
            self.identifiers += encode_property(Property.SUBSCRIPTION_IDENTIFIER, subscription.identifier)


class PublishEncoder:
    def __init__(self, connection: MqttConnection, topic_aliases: int) -> None:
        self._max_packet = connection.max_packet
        self._has_properties = connection.version == V5
        self._codecs = PUBLISH[connection.version]
        self._free_aliases = min(topic_aliases, MAX_TOPIC_ALIASES)
        self._aliases: dict[str, bytes] = {}  # The first topics get one each, and keep it.

    def encode(
        self, outgoing: Outgoing, qos: int, packet_id: int | None, is_repeat: bool, now: float
    ) -> bytes | None:
        """Return the packet for the message at `position`, or None if it is too large for the client."""
        first_byte = _PUBLISH | qos << QOS_SHIFT | outgoing.retain | (DUP if is_repeat else 0)
        topic, (payloads, attributes, _), position = outgoing.topic, outgoing.contents, outgoing.position
        properties = alias = None
        if self._has_properties:
            properties = outgoing.identifiers
            if attributes and attributes[position]:
                properties += properties_of(attributes[position])
            if outgoing.expires_at < NEVER:
                seconds = min(max(1, ceil(outgoing.time_left(now))), LONGEST_EXPIRY)
                properties += encode_property(Property.MESSAGE_EXPIRY, seconds)
            if known := self._aliases.get(topic):
                topic, properties = "", properties + known
            elif self._free_aliases:
                alias = encode_property(Property.TOPIC_ALIAS, len(self._aliases) + 1)
                properties += alias
        body = self._codecs[qos].encode(Publish(topic, packet_id, properties, payloads[position]))
        packet = PACKET.encode((first_byte, body))
        if len(packet) > self._max_packet:
            return None
        if alias:
            self._aliases[topic], self._free_aliases = alias, self._free_aliases - 1
        return packet
