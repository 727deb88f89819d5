"""Write a broker's capture of small messages on many connections, and beside it what really happened.

Each topic has one publisher and one to three subscribers, at a distance and a rate of loss of their own.
The busiest topic has a third of the traffic. Datagrams with messages are lost and resent, some several times,
and as many ACKs are lost. On the messages' way, a queue builds up and drains every few seconds. The waits in
publisher and broker are random.
The datagrams are compact, with abridged batches and without repair. The truth goes to OUT.json.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from pubsub_udp.analysis.stamps import ROUNDING_NS
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.abridged import BINDS
from pubsub_udp.wire.compact import CONNECTION_BITS, FIRST_TYPE, TIME_UNIT_US
from pubsub_udp.wire.control import CREATION, Creation
from pubsub_udp.wire.header import (
    ABRIDGED,
    DEFAULT_PORT,
    FROM_LISTENER,
    RETRANSMISSION,
    SEQUENCED,
    STAMP_BITS,
    STAMP_MASK,
    STAMPS_PER_SECOND,
    Kind,
)

START_US = 1_700_000_000 * 10**6
PACKETS_PER_PERIOD = 500_000  # made at once. All recovery ends within its period.
BUSY_US, PERIOD_US = 10_000_000, 11_000_000
MAX_ATTEMPTS = 5
QUEUE_PERIOD_US = 2_000_000
LONGEST_QUEUE_US = 100_000  # The queue then drains no faster than time passes, and keeps the order.
PAYLOAD = bytes(32)
HEAD = np.dtype(
    [
        ("record", "<u4", 4),
        ("ethernet", "S14"),
        ("ip", ">u2", 6),
        ("hosts", ">u4", 2),
        ("udp", ">u2", 4),
    ]
)
Frames = tuple[Column, Column]  # times, and pcap records of one size
Field = Column  # a row of bytes for each packet, or one row for all, with ABSENT where a byte is left out
ABSENT = -1


def fixed(values: Any, size: int) -> Field:
    return (np.reshape(values, (-1, 1)) >> 8 * np.arange(size)[::-1] & 0xFF).astype(np.int16)


def varint(values: Any) -> Field:
    values = np.reshape(values, (-1, 1))
    rest = values >> np.arange(0, max(int(values.max()).bit_length(), 1), 7)
    is_present = (rest > 0) | (np.arange(rest.shape[1]) == 0)
    return np.where(is_present, rest & 0x7F | 0x80 * (rest > 0x7F), ABSENT).astype(np.int16)


def constant(data: bytes) -> Field:
    return np.array([list(data)], np.int16)


def only_where(condition: Column, field: Field) -> Field:
    return np.where(condition[:, None], field, ABSENT)


def joined(count: int, *fields: Field) -> Field:
    return np.hstack(
        [np.empty((count, 0), np.int16), *(np.broadcast_to(f, (count, f.shape[1])) for f in fields)]
    )


def whole_units(time_us: Any) -> Any:
    """The wire rounds ages, so the truth has only times that it can tell."""
    return time_us // TIME_UNIT_US * TIME_UNIT_US


class Hop(NamedTuple):
    frames: list[Frames]
    handed_on_us: Column


class Connection:
    """This carries one topic in one direction. ACKs go the other way."""

    def __init__(self, random: np.random.Generator, place: int, topic: int, to_subscriber: bool) -> None:
        self.id = int(random.integers(1, 1 << CONNECTION_BITS))
        self.to_subscriber = to_subscriber
        self.delay_us = whole_units(int(np.exp(random.uniform(np.log(100), np.log(20_000)))))
        self._lost_data = 0
        self._random, self._place, self._topic = random, place, topic
        self._loss = random.choice([0, 0.001, 0.01, 0.05])
        self._numbers = self._acks = self._messages = self._lost_acks = 0
        self._longest_queue_us = random.uniform(0, LONGEST_QUEUE_US)
        self._queue_phase = random.uniform(0, 2 * np.pi)
        self.round_trips_us = [np.array([2 * self.delay_us])]  # those that the broker's capture shows

    @property
    def lost(self) -> int:
        return self._lost_data + self._lost_acks

    def _queue_us(self, sent_us: Column) -> Column:
        """Return the wait of datagrams that leave at these times. There is none for half of the time."""
        wave = np.sin(2 * np.pi * (sent_us - START_US) / QUEUE_PERIOD_US + self._queue_phase)
        return whole_units((self._longest_queue_us * np.maximum(wave, 0) ** 2).astype(np.int64))

    def open(self) -> Iterator[Frames]:
        """Send the channel's name, its ACK, and an ACK of that."""
        record = [varint(0), varint(0), constant(CREATION.encode(Creation(f"sensors/{self._topic}")))]
        there_us, back_us = self._half_trips_us()
        time_us = np.array([START_US - 100_000])
        yield from self._frames(time_us, True, Kind.CREATION, 1, record, topic=1, flags=SEQUENCED)
        self._numbers = 1
        yield from self._ack(time_us + there_us, False, 1, np.array([1]), 1)
        self._acks = 1
        yield from self._heartbeat(time_us + there_us + back_us + 1)

    def carry(self, born_us: Column, ready_us: Column) -> Hop:
        """Send each message when it is ready, and again after a timeout until it gets through."""
        attempts = np.minimum(self._random.geometric(1 - self._loss, len(born_us)), MAX_ATTEMPTS)
        message = np.repeat(np.arange(len(born_us)), attempts)
        attempt = np.arange(len(message)) - (np.cumsum(attempts) - attempts)[message]
        sent_us = ready_us[message] + attempt * (2 * self.delay_us + 1000)
        arrives = attempt == attempts[message] - 1
        handed_on_us = np.maximum.accumulate((sent_us + self.delay_us + self._queue_us(sent_us))[arrives])
        order = np.argsort(sent_us, kind="stable")
        message, attempt, sent_us, arrives = (
            column[order] for column in (message, attempt, sent_us, arrives)
        )
        number = self._numbers + 1 + np.arange(len(message))
        index = self._messages + 1 + message

        binds, name = message == 0, f"pub-{self._topic:04}".encode()  # once in each period
        record = [
            varint(index >> 8),
            varint((sent_us - born_us[message]) // TIME_UNIT_US),
            fixed(BINDS * binds, 1),
            only_where(binds, fixed(self._topic + 1, 8)),
            varint(index),
            only_where(binds, constant(len(name).to_bytes() + name)),
            constant(PAYLOAD),
        ]
        flags = SEQUENCED | ABRIDGED | RETRANSMISSION * (attempt > 0)
        arrival_us = sent_us + self.delay_us + self._queue_us(sent_us)
        time_us = sent_us if self.to_subscriber else arrival_us
        seen = arrives | self.to_subscriber
        tail = [joined(len(message), *record)[seen]]
        data = self._frames(
            time_us[seen],
            True,
            Kind.PUBLICATION,
            number[seen],
            tail,
            1,
            flags[seen],
            index[seen],
            sent_us[seen],
        )

        largest = number[arrives]
        count = 1 + np.arange(len(largest))
        ack_us = arrival_us[arrives] + self.delay_us * self.to_subscriber
        missing = np.diff(largest, prepend=self._numbers) - 1
        # A publisher's messages are confirmed as far as they have arrived in order.
        in_order = np.searchsorted(handed_on_us, arrival_us[arrives], side="right")
        confirmed = None if self.to_subscriber else self._messages + in_order
        is_lost = self._random.random(len(count)) < self._loss
        is_lost[-1] = False  # The last ACK has the totals.
        shown = ~(is_lost & self.to_subscriber)
        # Each ACK covers the datagrams since the last hole, and so makes up for those that were lost.
        since_hole = np.maximum.accumulate(np.where(missing > 0, count - 1, 0))
        columns = (
            self._acks + count,
            largest,
            self._numbers - self._lost_data + count,
            missing[since_hole],
            count - since_hole,
        )
        acks = self._ack(
            ack_us[shown],
            False,
            *(each[shown] for each in columns),
            None if confirmed is None else confirmed[shown],
        )
        if self.to_subscriber:
            self.round_trips_us.append((ack_us - sent_us[arrives])[shown].astype(np.int32))
        self._lost_acks += int(is_lost.sum())
        self._numbers += len(message)
        self._acks += len(largest)
        self._messages += len(born_us)
        self._lost_data += len(message) - len(largest)
        return Hop([*data, *acks, *self._heartbeat(ack_us[-1:] + 200_000)], handed_on_us)

    def _heartbeat(self, time_us: Column) -> Iterator[Frames]:
        """Send a heartbeat from the side that otherwise only acknowledges."""
        self._acks += 1
        self._numbers += 1
        yield from self._frames(time_us, False, Kind.HEARTBEAT, self._acks, [])
        yield from self._ack(
            time_us + self._half_trips_us()[1],
            True,
            self._numbers,
            np.array([self._acks]),
            self._acks - self._lost_acks,
        )

    def _half_trips_us(self) -> tuple[int, int]:
        """Return the times from the broker to the data's receiver and back, and to its sender and back."""
        return (2 * self.delay_us, 0) if self.to_subscriber else (0, 2 * self.delay_us)

    def _ack(
        self,
        time_us: Column,
        forward: bool,
        number: Any,
        largest: Column,
        received: Any,
        missing: Any = 0,
        arrived: Any = 1,
        confirmed: Column | None = None,
    ) -> list[Frames]:
        has_gap = np.broadcast_to(missing, len(time_us)) > 0
        totals = [varint(each) for each in (largest, largest - received, 0, 0)]
        body = [*totals, varint(arrived), only_where(has_gap, varint(missing))]
        body += [] if confirmed is None else [varint(confirmed)]
        return self._frames(
            time_us, forward, Kind.ACK, number, body, int(confirmed is not None), 0, 1 + has_gap
        )

    def _frames(
        self,
        time_us: Column,
        forward: bool,
        kind: Kind,
        number: Any,
        tail: list[Field],
        topic: int = 0,
        flags: Any = 0,
        sequence: Any = 0,
        sent_us: Column | None = None,
    ) -> list[Frames]:
        """`tail` is all that follows the packet's length."""
        from_broker, count = forward == self.to_subscriber, len(time_us)
        if sent_us is None:
            sent_us = time_us - (0 if from_broker else self.delay_us)
        sent_us = sent_us - START_US + (PERIOD_US if from_broker else self.id % 10**9 + PERIOD_US)
        rest = joined(count, *tail)
        packets = joined(
            count,
            fixed(FIRST_TYPE | kind, 1),
            fixed(sequence, 1),
            fixed(topic, 4),
            fixed(flags | FROM_LISTENER * from_broker, 1),
            fixed(self.id, CONNECTION_BITS // 8),
            fixed(sent_us * STAMPS_PER_SECOND // 10**6 & STAMP_MASK, STAMP_BITS // 8),
            varint(number),
            varint((rest != ABSENT).sum(axis=1)),
            rest,
        )
        sizes, frames = (packets != ABSENT).sum(axis=1), []
        for size in np.unique(sizes):
            alike = packets[sizes == size]
            payloads = alike[alike != ABSENT].astype(np.uint8).reshape(-1, size)
            frames.append(self._records(time_us[sizes == size], from_broker, payloads))
        return frames

    def _records(self, time_us: Column, from_broker: bool, payloads: Column) -> Frames:
        ends = [(0x0A01_0001 + self._place, 40_000 + self._place % 20_000), (0x0A00_0001, DEFAULT_PORT)]
        hosts, ports = zip(*(ends[::-1] if from_broker else ends), strict=True)
        head, size = np.zeros(len(time_us), HEAD), HEAD.itemsize + payloads.shape[1] - 16
        head["record"][:, 0], head["record"][:, 1] = np.divmod(time_us, 10**6)
        head["record"][:, 2:] = size
        head["ethernet"], head["hosts"] = b"\2\0\0\0\0\1\2\0\0\0\0\2\x08\0", hosts
        head["ip"], head["udp"] = (0x4500, size - 14, 0, 0x4000, 0x4011, 0), (*ports, size - 34, 0)
        return time_us, np.hstack([head.view(np.uint8).reshape(len(head), -1), payloads])


def in_order_of_time(parts: list[Frames]) -> bytes:
    order = np.argsort(np.concatenate([time_us for time_us, _ in parts]), kind="stable")
    records = [record for _, rows in parts for record in rows.view(f"V{rows.shape[1]}").ravel().tolist()]
    return b"".join([records[row] for row in order.tolist()])


def synthesize(path: Path, packets: int, topics: int = 50, seed: int = 0) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    connections = [
        [Connection(random, 4 * topic + hop, topic, hop > 0) for hop in range(2 + topic % 3)]
        for topic in range(topics)
    ]
    shares = 1 / np.arange(1, topics + 1) ** 1.2
    shares /= 2 * (shares * [len(hops) for hops in connections]).sum()
    periods = -(-packets // PACKETS_PER_PERIOD)
    latencies_us: list[list[Column]] = [[] for _ in connections]
    frames = [part for hops in connections for connection in hops for part in connection.open()]
    written = 0
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262_144, 1))
        for period in range(periods):
            for (publisher, *subscribers), share, latencies in zip(
                connections, shares, latencies_us, strict=True
            ):
                count = int(share * packets / periods) + 1
                born_us = (
                    START_US + period * PERIOD_US + whole_units(np.sort(random.integers(0, BUSY_US, count)))
                )
                up = publisher.carry(born_us, after_a_wait(random, born_us, 30))
                frames += up.frames
                for subscriber in subscribers:
                    down = subscriber.carry(born_us, after_a_wait(random, up.handed_on_us, 200))
                    frames += down.frames
                    latencies.append((down.handed_on_us - born_us).astype(np.int32))
            written += sum(len(time_us) for time_us, _ in frames)
            file.write(in_order_of_time(frames))
            frames = []
    return {
        "packets": written,
        "connections": {
            f"{each.id:016x}": {
                "lost": each.lost,
                "rtt_ms": percentiles_ms(np.concatenate(each.round_trips_us)),
            }
            for hops in connections
            for each in hops
        },
        "topics": {
            f"sensors/{topic}": topic_truth(np.concatenate(parts)) for topic, parts in enumerate(latencies_us)
        },
    }


def after_a_wait(random: np.random.Generator, time_us: Column, median_us: int) -> Column:
    return np.maximum.accumulate(
        time_us + whole_units(random.lognormal(np.log(median_us), 0.8, len(time_us)).astype(np.int64))
    )


def percentiles_ms(samples_us: Column) -> dict[str, float]:
    return {f"p{p}": np.percentile(samples_us, p, method="inverted_cdf") / 1000 for p in (50, 90, 99)}


def topic_truth(latencies_us: Column) -> dict[str, Any]:
    return {"delivered": len(latencies_us), "latency_ms": percentiles_ms(latencies_us)}


def compare(report: dict[str, Any], truth: dict[str, Any]) -> tuple[int, float]:
    """Return how many counts of loss and deliveries are wrong, and a percentile's largest relative error.

    A latency rests on send stamps, so their rounding is no error.
    """
    lost = dict.fromkeys(truth["connections"], 0)
    errors = []
    for link in report["links"]:
        lost[link["connection"]] += link["lost"]
        errors += [
            link["rtt_ms"][p] / ms - 1 for p, ms in truth["connections"][link["connection"]]["rtt_ms"].items()
        ]
    wrong = sum(lost[name] != known["lost"] for name, known in truth["connections"].items())
    topics = {topic["name"]: topic for topic in report["topics"]}
    for name, known in truth["topics"].items():
        wrong += (topics[name]["delivered"], topics[name]["undelivered"]) != (known["delivered"], 0)
        errors += [
            max(0, abs(topics[name]["latency_ms"][p] - ms) - ROUNDING_NS / 1e6) / ms
            for p, ms in known["latency_ms"].items()
        ]
    return wrong, max(map(abs, errors))


@click.command(help=__doc__)
@click.option(
    "--packets", type=click.IntRange(1), required=True, help="About how many; a few more are written."
)
@click.option("--topics", type=click.IntRange(1, 9999), default=50, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
def main(packets: int, topics: int, seed: int, out: Path) -> None:
    truth = synthesize(out, packets, topics, seed)
    Path(f"{out}.json").write_text(json.dumps(truth, indent=1))
    click.echo(f"{truth['packets']:,} packets on {len(truth['connections'])} connections", err=True)


if __name__ == "__main__":
    main()
