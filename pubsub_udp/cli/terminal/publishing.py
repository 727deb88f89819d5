"""The interactive publisher has these commands."""

from pubsub_udp.cli.terminal.base import Terminal
from pubsub_udp.cli.terminal.words import Word
from pubsub_udp.wire import classic


class PublisherTerminal(Terminal):
    title = "publisher"
    _published = 0

    def _own_words(self) -> list[Word]:
        return [
            Word("CREATE", ("Topic",), "create a topic", self._create),
            Word("PUBLISH", ("Topic", "Message"), "publish the rest of the line", self._publish),
            Word("DROP", ("Topic",), "remove a topic, and tell its subscribers", self._drop),
        ]

    def _counts(self) -> dict[str, int]:
        return {"published": self._published}

    async def _create(self, topic: str) -> None:
        async def create() -> bytes:
            created = await self._client.create_topic(topic)
            self.own_topics[topic] = None
            return classic.CREATED if created else classic.ALREADY_EXISTS

        await self._request("CREATION", create())

    async def _publish(self, topic: str, message: str) -> None:
        async def publish() -> bytes:
            await self._client.publish(topic, message.encode(errors="surrogateescape"))
            await self._client.flush()
            self.own_topics[topic] = None
            self._published += 1
            return classic.PUBLISHED

        await self._request("PUBLICATION", publish())

    async def _drop(self, topic: str) -> None:
        async def drop() -> bytes:
            await self._client.drop_topic(topic)
            self.own_topics.pop(topic, None)
            return b"Topic removal successful."

        await self._request("COMMAND", drop())
