"""A target says what the medians of a row have to show."""

from collections.abc import Callable
from math import inf, nan
from typing import NamedTuple

Figures = dict[str, float]


class Target(NamedTuple):
    title: str
    figure: Callable[[Figures], float]  # of the medians
    least: float = 0
    most: float = inf


def ratio(one: str, other: str, least: float = 0, most: float = inf) -> Target:
    """It is unknown, and so missed, if the other system did not finish."""

    def figure(figures: Figures) -> float:
        return figures[one] / figures[other] if figures[other] < inf else nan

    return Target(f"{one} / {other}", figure, least, most)


def plain(name: str, least: float = 0, most: float = inf) -> Target:
    return Target(name, lambda figures: figures[name], least, most)
