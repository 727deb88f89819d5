"""Durations as (value, count) pairs, which merge exactly in any order."""

from collections.abc import Iterable
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column

_POWERS_OF_TEN: Final = 10 ** np.arange(19, dtype=np.int64)
_DIGITS: Final = 3  # so a percentile is within 0.5%
_PERCENTILES: Final = (50, 90, 99)


class Histogram(NamedTuple):
    ns: Column
    weight: Column

    @classmethod
    def of(cls, samples_ns: Column, weights: Column | None = None) -> "Histogram":
        """Rounds all but the largest, which stays exact. Negative samples are timestamp noise: 0."""
        samples = np.maximum(samples_ns, 0)
        digits = np.searchsorted(_POWERS_OF_TEN, samples, side="right")
        unit = _POWERS_OF_TEN[np.maximum(digits - _DIGITS, 0)]
        largest = samples.max(initial=0)
        rounded = np.minimum((samples + unit // 2) // unit * unit, largest)
        rounded[samples == largest] = largest
        values, codes = np.unique(rounded, return_inverse=True)
        return cls(values, np.bincount(codes, weights, len(values)).astype(np.int64))

    @classmethod
    def merged(cls, parts: Iterable["Histogram"]) -> "Histogram":
        nothing = np.zeros(0, np.int64)
        values, weights = zip(cls(nothing, nothing), *parts, strict=True)
        return cls(np.concatenate(values), np.concatenate(weights))

    def shifted(self, ns: int) -> "Histogram":
        return Histogram(self.ns + ns, self.weight)

    def percentile(self, percent: int) -> int:
        """By nearest rank."""
        order = np.argsort(self.ns)
        ranks = np.cumsum(self.weight[order])
        return int(self.ns[order[np.searchsorted(ranks * 100, ranks[-1] * percent)]])

    def summary_ms(self) -> dict[str, float] | None:
        if not len(self.ns):
            return None
        figures = {f"p{percent}": self.percentile(percent) for percent in _PERCENTILES}
        return {name: ns / 1e6 for name, ns in (figures | {"max": int(self.ns.max())}).items()}
