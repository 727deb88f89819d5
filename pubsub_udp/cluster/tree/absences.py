"""Keeps what this broker's publishers send while other brokers are cut off, and counts what does not fit."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.cluster.tree.lately import Lately, Parcel
from pubsub_udp.cluster.tree.local_delivery import EVERY_TOPIC, UNKNOWN_GAP
from pubsub_udp.wire.control import GapNotice, GapReason
from pubsub_udp.wire.envelope import RECENT, UNNOTICED

MAX_NAMED_GAPS: Final = 10_000
MAX_ABSENT: Final = 1000


class Loss(NamedTuple):
    topic: str
    notice: GapNotice
    nice: int
    born: float
    serial: int  # of the last parcel
    stage: int = 0  # flags for its envelope


@dataclass
class _Absent:
    name: str
    serial: int  # of the first parcel that it may lack
    overflowed_at: float | None  # if a batch from before the cut was noticed is gone, when it arrived
    is_back: bool = False  # and is being brought up to date


class Absences:
    def __init__(
        self,
        settings: BrokerSettings,
        unnoticed: Callable[[], float],
        hold: Callable[[Parcel], None],
        release: Callable[[Parcel], None],
    ) -> None:
        """`hold` and `release` are for a parcel's supplies."""
        self.bytes = 0
        self.lately = Lately(settings, unnoticed)
        self._max_bytes = settings.queue_bytes
        self._hold = hold
        self._release = release
        self._absent: dict[int, _Absent] = {}
        self._kept_from: int | None = None
        self._kept: deque[Parcel] = deque()
        self._losses: dict[tuple[str, int], Loss] = {}

    def __contains__(self, broker: object) -> bool:
        return broker in self._absent

    @property
    def are_awaited(self) -> bool:
        return self._kept_from is not None

    @property
    def names(self) -> list[str]:
        return [each.name for each in self._absent.values() if not each.is_back]

    def on_left(self, brokers: dict[int, str], serial: int, now: float) -> None:
        """`serial` is that of the first parcel that is not confirmed."""
        for parcel in self.lately.take(now):
            self._hold(parcel)
            self._kept.append(parcel)
            self.bytes += parcel.batch.weight
        self._kept = deque(sorted(self._kept, key=lambda parcel: parcel.serial))
        unnoticed = (each.serial for each in self._kept if each.batch.arrived >= now - self.lately.span())
        serial = min(serial, next(unnoticed, serial))
        overflowed_at = (
            self.lately.overflowed_at if self.lately.overflowed_at >= now - self.lately.span() else None
        )
        for broker, name in brokers.items():
            self._absent.setdefault(broker, _Absent(name, serial, overflowed_at)).is_back = False
        while len(self._absent) > MAX_ABSENT:
            del self._absent[next(iter(self._absent))]
        self._tidy()
        self._shed()

    def returned(self, is_present: Callable[[int], bool]) -> list[int]:
        brokers = list(filter(is_present, self._absent))
        for broker in brokers:
            self._absent[broker].is_back = True
        return brokers

    def forget(self, brokers: Sequence[int]) -> None:
        for broker in brokers:
            self._absent.pop(broker, None)
        self._tidy()

    def keep(self, parcel: Parcel) -> None:
        if self._kept_from is None or parcel.serial < self._kept_from:
            self._release(parcel)
            self.lately.add(parcel)
            return
        self._kept.append(parcel)
        self.bytes += parcel.batch.weight
        self._shed()

    def _shed(self) -> None:
        while self.bytes > self._max_bytes:
            self._count_lost(self._drop_oldest())

    def losses_of(self, brokers: Sequence[int]) -> Iterator[tuple[Loss, list[int]]]:
        """Each with the brokers that it concerns."""
        for broker in brokers:
            if (time := self._absent[broker].overflowed_at) is not None:
                yield Loss(EVERY_TOPIC, UNKNOWN_GAP, 0, time, -1, RECENT | UNNOTICED), [broker]
        awaited = {each: self._absent[each].serial for each in brokers}
        for loss in self._losses.values():
            if concerned := [broker for broker, serial in awaited.items() if serial <= loss.serial]:
                yield loss, concerned

    def parcels_for(self, brokers: Sequence[int]) -> list[Parcel]:
        start = min((self._absent[each].serial for each in brokers), default=None)
        return [] if start is None else [parcel for parcel in self._kept if parcel.serial >= start]

    def _drop_oldest(self) -> Parcel:
        parcel = self._kept.popleft()
        self.bytes -= parcel.batch.weight
        assert self._kept or not self.bytes, "nothing is kept, but bytes are counted"
        self._release(parcel)
        return parcel

    def _count_lost(self, parcel: Parcel) -> None:
        topic, batch, head = parcel.topic, parcel.batch, parcel.batch.head
        if known := self._losses.get((topic, head.stream)):
            missed, span_us = known.notice.missed + head.messages, _span_us(known.born, batch)
            notice = known.notice._replace(last=head.last, missed=missed, offset=span_us)
            self._losses[topic, head.stream] = known._replace(notice=notice, serial=parcel.serial)
        elif len(self._losses) < MAX_NAMED_GAPS:
            notice = GapNotice(
                GapReason.CUT_OFF, head.stream, head.first, head.last, head.messages, head.publisher
            )._replace(offset=_span_us(batch.born, batch))
            self._losses[topic, head.stream] = Loss(topic, notice, batch.nice, batch.born, parcel.serial)
        else:
            self._losses[EVERY_TOPIC, 0] = Loss(EVERY_TOPIC, UNKNOWN_GAP, 0, batch.born, parcel.serial)

    def _tidy(self) -> None:
        start = min((each.serial for each in self._absent.values()), default=None)
        self._kept_from = start
        while self._kept and (start is None or self._kept[0].serial < start):
            self.lately.add(self._drop_oldest())
        self._losses = {
            key: each for key, each in self._losses.items() if start is not None and each.serial >= start
        }


def _span_us(start: float, last: Batch) -> int:
    """Return how long a loss lasted. Between brokers a gap's `offset` carries that, and 0 means unknown."""
    return max(1, int((last.arrived - start) * 1e6))
