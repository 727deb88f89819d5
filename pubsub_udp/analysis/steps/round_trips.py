"""A capture point cuts a round trip in two: to the listener and back, and to the client and back."""

from pubsub_udp.analysis.histogram import Histogram


def join_halves(one: Histogram, other: Histogram) -> Histogram:
    """The samples of the longer half, each with the median of the shorter.

    The halves are sampled at different moments and cannot be paired. At either end of the path the shorter
    one is next to nothing, which makes this exact.
    """
    if not len(one.ns) or not len(other.ns):
        return Histogram.merged([])
    one_median, other_median = one.percentile(50), other.percentile(50)
    return one.shifted(other_median) if one_median >= other_median else other.shifted(one_median)
