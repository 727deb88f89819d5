"""A job is what a client's process needs, whichever API it uses. The first release's code runs it too."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import pubsub_udp
from tools.prove_system.journal import RUN, Journal, number_in, payload_for
from tools.prove_system.plan import Client

TOPICS: Final = 2
BURST: Final = 3
TIMEOUT: Final = 600  # No fault lasts this long, so a client that gives up has found a defect.


class Job:
    def __init__(self, client: Client, address: str, folder: Path, key_file: str | None) -> None:
        self.client = client
        self.address = address
        self.key_file = key_file
        self.journal = Journal(folder / f"{client.name}.journal")
        self._folder = folder
        self._count = 0

    @property
    def has_begun(self) -> bool:
        return (self._folder / "begin").exists()

    @property
    def is_over(self) -> bool:
        return (self._folder / "end").exists()

    @property
    def connect_options(self) -> dict[str, Any]:
        name = f"{self.client.name}-{self.journal.run}" if self.client.is_visitor else self.client.name
        spool = {"spool": self._folder / f"{name}.spool"} if self.client.has_spool else {}
        return {"name": name, "key_file": self.key_file, "timeout": TIMEOUT, **spool, **self.client.connect}

    @property
    def subscribe_options(self) -> dict[str, Any]:
        return {"on_gap": self._note_gap, **(self.client.subscribe or {})}

    def pause(self) -> float:
        """Return the time until the next message. They come in bursts, which costs less CPU."""
        burst = 1 if self.client.is_visitor else BURST
        if self._count % burst:
            return 0
        interval = burst / self.client.rate
        return interval - time.monotonic() % interval

    @contextmanager
    def publication(self) -> Iterator[tuple[str, bytes]]:
        """Give the next message to the block, which publishes it. A kill inside leaves it in doubt."""
        self._count += 1
        topic, number = (
            f"data/{self.client.name}/{self._count % TOPICS}",
            self.journal.run * RUN + self._count,
        )
        self.journal.note("publishing", topic, number)
        with self.noting_failures():
            yield topic, payload_for(topic, number)
            self.journal.note("published", topic, number)

    @contextmanager
    def noting_failures(self) -> Iterator[None]:
        try:
            yield
        except pubsub_udp.Unconfirmed as error:
            for topic, payload, _ in error.messages:
                self.journal.note("failed", topic, number_in(payload), str(error))

    def _note_gap(self, gap: "pubsub_udp.Gap") -> None:
        self.journal.note("gap", gap.topic, gap.count, gap.reason)
