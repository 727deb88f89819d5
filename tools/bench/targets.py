"""A target says what the medians of a row have to show."""

from collections.abc import Callable
from math import inf, nan
from statistics import median
from typing import NamedTuple

Figures = dict[str, float]


class Target(NamedTuple):
    title: str
    figure: Callable[[Figures], float]  # of the runs' summaries
    least: float = 0
    most: float = inf
    summary: Callable[[list[float]], float] = median  # With `max`, every run has to meet the target.


def ratio(one: str, other: str, least: float = 0, most: float = inf) -> Target:
    """It is unknown, and so missed, if the other system did not finish."""

    def figure(figures: Figures) -> float:
        return figures[one] / figures[other] if figures[other] < inf else nan

    return Target(f"{one} / {other}", figure, least, most)


def plain(name: str, least: float = 0, most: float = inf) -> Target:
    return Target(name, lambda figures: figures[name], least, most)
