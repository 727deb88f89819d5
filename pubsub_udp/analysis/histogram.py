"""Keeps durations as (value, count) pairs, which merge exactly in any order."""

from collections.abc import Iterable
from typing import Any, Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column

_POWERS_OF_TEN: Final = 10 ** np.arange(19, dtype=np.int64)
_DIGITS: Final = 3  # Three significant digits keep a percentile within 0.5%.
_PER_UNIT: Final = 10**_DIGITS + 1  # rounding up can reach the next power of ten
_PERCENTILES: Final = (50, 90, 99)
_BUCKETS_PER_DECADE: Final = 10


def rounded(samples_ns: Column) -> Column:
    """Round the samples to three significant digits. A negative one is timestamp noise, and becomes 0."""
    digits, exponent = _scientific(np.maximum(samples_ns, 0))
    values: Column = digits * _POWERS_OF_TEN[exponent]
    return values


def _scientific(samples: Column) -> tuple[Column, Column]:
    exponent = np.log10(np.maximum(samples, 10 ** (_DIGITS - 1))).astype(np.intp) - (_DIGITS - 1)
    return (samples / _POWERS_OF_TEN[exponent] + 0.5).astype(np.int64), exponent


class Histogram(NamedTuple):
    ns: Column
    weight: Column

    @classmethod
    def of(cls, samples_ns: Column, weights: Column | None = None) -> "Histogram":
        """Build a histogram of rounded samples. The largest stays exact."""
        samples = np.maximum(samples_ns, 0)
        if not len(samples):
            return cls(samples, samples)
        largest = samples.max()
        digits, exponent = _scientific(samples)
        codes = exponent * _PER_UNIT + digits
        codes[samples == largest] = codes.max() + 1
        lowest = codes.min()
        counts = np.bincount(codes - lowest, weights)
        used = np.flatnonzero(counts)
        exponent, digits = np.divmod(used + lowest, _PER_UNIT)
        values = np.minimum(digits * _POWERS_OF_TEN[exponent], largest)
        values[-1] = largest
        return cls(values, counts[used].astype(np.int64))

    @classmethod
    def around_median(cls, samples_ns: Column) -> "Histogram":
        """Build a histogram of samples that share a large unknown term.

        Round only their distance from the median."""
        median = np.partition(samples_ns, len(samples_ns) // 2)[len(samples_ns) // 2]
        above = cls.of(samples_ns[samples_ns >= median] - median)
        below = cls.of(median - samples_ns[samples_ns < median])
        return cls.merged([above, cls(-below.ns, below.weight)]).shifted(median)

    @classmethod
    def from_rows(cls, rows: Column) -> "Histogram":
        return cls(rows["ns"], rows["weight"])

    @classmethod
    def merged(cls, parts: Iterable["Histogram"]) -> "Histogram":
        nothing = np.zeros(0, np.int64)
        values, weights = zip(cls(nothing, nothing), *parts, strict=True)
        return cls(np.concatenate(values), np.concatenate(weights))

    def shifted(self, ns: int) -> "Histogram":
        return Histogram(self.ns + ns, self.weight)

    def percentiles(self, *percents: int) -> list[int]:
        """Return the percentiles, by the nearest-rank method."""
        order = np.argsort(self.ns)
        ranks = np.cumsum(self.weight[order])
        places = np.searchsorted(ranks * 100, [ranks[-1] * percent for percent in percents])
        return list(self.ns[order[places]].tolist())

    def median(self) -> int:
        return self.percentiles(50)[0]

    def summary_ms(self) -> dict[str, float] | None:
        if not len(self.ns):
            return None
        names = [*(f"p{percent}" for percent in _PERCENTILES), "max"]
        return {name: ns / 1e6 for name, ns in zip(names, self.percentiles(*_PERCENTILES, 100), strict=True)}

    def summary_with_mean_ms(self) -> dict[str, float] | None:
        if (summary := self.summary_ms()) is None:
            return None
        # Python's integers neither overflow nor depend on the order of the sum.
        total_ns = sum(map(int.__mul__, self.ns.tolist(), self.weight.tolist()))
        return {"mean": total_ns // int(self.weight.sum()) / 1e6} | summary

    def buckets_ms(self) -> list[dict[str, Any]]:
        """Return logarithmic buckets for plots. The first also holds everything under a microsecond."""
        buckets = (np.log10(np.maximum(self.ns, 1000)) * _BUCKETS_PER_DECADE).astype(np.intp)
        counts = np.bincount(buckets, self.weight)
        return [
            {"from_ms": _edge_ms(bucket), "to_ms": _edge_ms(bucket + 1), "count": int(counts[bucket])}
            for bucket in np.flatnonzero(counts).tolist()
        ]


def _edge_ms(bucket: int) -> float:
    return float(f"{10 ** (bucket / _BUCKETS_PER_DECADE - 6):.3g}")
