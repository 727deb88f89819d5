"""Write readings to a database in batches. Start as many of these as the database can use.

    pubsub-udp broker --store data --keep 7d
    python examples/writer.py readings.db

A reading is acknowledged only once it is committed, so killing a writer loses nothing. It may then come
twice, which the primary key makes harmless. A reading that is no number goes to the topic `failed/readings`,
where `--keep` keeps it. On SIGTERM a writer finishes its batch and leaves, so that nothing comes twice.
"""

import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import closing, suppress

from pubsub_udp import Message, aio

BATCH_SIZE = 200
BATCH_SECONDS = 0.2


async def next_batch(subscription: aio.Subscription) -> list[Message]:
    batch = []
    with suppress(TimeoutError):  # Cancelling a receive loses nothing.
        async with asyncio.timeout(BATCH_SECONDS):
            while len(batch) < BATCH_SIZE:
                batch.append(await anext(subscription))
    return batch


def insert(database: sqlite3.Connection, batch: list[Message]) -> None:
    """Commit the batch and acknowledge it. This runs in a thread, so that the client stays responsive."""
    written = []
    with database:
        for message in batch:
            try:
                row = message.id, message.topic, message.time, float(message.payload)
            except ValueError:
                message.nak()
            else:
                database.execute("INSERT OR IGNORE INTO readings VALUES (?, ?, ?, ?)", row)
                written.append(message)
    for message in written:
        message.ack()


async def main(path: str) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    with closing(sqlite3.connect(path, timeout=20, check_same_thread=False)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS readings (id TEXT PRIMARY KEY, topic, time, value)")
        async with aio.connect(key_file=os.environ.get("PUBSUB_UDP_KEY_FILE")) as client:
            subscription = await client.subscribe(
                "sensors/#",
                durable="writers",
                group="writers",
                ack="manual",
                dead_letter="failed/readings",
                max_deliveries=3,
            )
            print("writing", flush=True)
            while not stopping.is_set():
                if batch := await next_batch(subscription):
                    await asyncio.to_thread(insert, database, batch)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(sys.argv[1]))
