"""Latencies are counted in buckets 1% wide, so that their memory does not grow with the messages."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import floor, log
from typing import Final

_GROWTH: Final = 1.01
_SHORTEST: Final = 1e-6
_PERCENTILES: Final = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}


class Latencies:
    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.longest = 0.0

    def add(self, seconds: list[float]) -> None:
        """Add many latencies at once. Sorted, they take a step for each bucket and not for each message."""
        seconds = sorted(seconds)
        start = 0
        while start < len(seconds):
            bucket = floor(log(max(seconds[start], _SHORTEST), _GROWTH))
            end = bisect_left(seconds, _GROWTH ** (bucket + 1), start + 1)
            self.counts[bucket] += end - start
            start = end
        self.longest = max([self.longest, *seconds[-1:]])

    def merge(self, counts: Iterable[Sequence[int]], longest: float) -> None:
        for bucket, count in counts:
            self.counts[bucket] += count
        self.longest = max(self.longest, longest)

    def percentiles_ms(self) -> dict[str, float]:
        buckets = sorted(self.counts)
        ranks = list(accumulate(self.counts[bucket] for bucket in buckets))
        found = {
            name: _GROWTH ** buckets[bisect_left(ranks, share * ranks[-1])]
            for name, share in _PERCENTILES.items()
        }
        return {name: round(seconds * 1000, 3) for name, seconds in (found | {"max": self.longest}).items()}
