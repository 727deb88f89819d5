"""Finds a few sets of features that hold every pair between them."""

from itertools import combinations


def pairs_of(features):
    return {frozenset(each) for each in combinations(features, 2)}


def covering(features, size, apart):
    """Return sets of up to `size` features. A pair that is in `apart` gets a set to itself."""
    left, rows = pairs_of(features), []
    for pair in combinations(features, 2):
        if frozenset(pair) not in left:
            continue
        row = list(pair)
        while len(row) < size and frozenset(pair) not in apart:
            new = {each: {frozenset((each, other)) for other in row} for each in features if each not in row}
            gains = {each: len(pairs & left) for each, pairs in new.items() if pairs.isdisjoint(apart)}
            if not any(gains.values()):
                break
            row.append(max(gains, key=gains.get))
        left -= pairs_of(row)
        rows.append(tuple(sorted(row, key=features.index)))
    return rows
