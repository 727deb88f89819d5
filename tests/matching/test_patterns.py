from functools import cache
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.covering import pattern_covers, pattern_matches
from pubsub_udp.matching.names import check_pattern, check_topic
from pubsub_udp.matching.patterns import PatternIndex

LEVELS = ["a", "b", "", "$s"]
TOPICS = st.lists(st.sampled_from(LEVELS), min_size=1, max_size=4).map("/".join)
PATTERNS = st.tuples(
    st.lists(st.sampled_from([*LEVELS, "+"]), max_size=3), st.sampled_from([*LEVELS, "+", "#"])
).map(lambda parts: "/".join([*parts[0], parts[1]]))


# "x" stands for any level that no pattern names.
EVERY_TOPIC = ["/".join(levels) for depth in range(1, 6) for levels in product([*LEVELS, "x"], repeat=depth)]


@cache
def topics_of(pattern):
    return frozenset(topic for topic in EVERY_TOPIC if matches(pattern, topic))


def matches(pattern, topic):
    if topic.startswith("$") and pattern[:1] in ("+", "#"):
        return False
    wanted, levels = pattern.split("/"), topic.split("/")
    if wanted[-1] == "#":
        wanted, levels = wanted[:-1], levels[: len(wanted) - 1]
    return len(wanted) == len(levels) and all(
        one in ("+", other) for one, other in zip(wanted, levels, strict=True)
    )


@given(st.sets(PATTERNS, max_size=30), st.lists(TOPICS, min_size=1))
def test_the_index_equals_brute_force_and_ends_empty(patterns, topics):
    index = PatternIndex()
    for pattern in patterns:
        index.add(pattern, pattern)
    for topic in topics:
        assert sorted(index.matching(topic)) == sorted(each for each in patterns if matches(each, topic))
    for pattern in patterns:
        index.remove(pattern, pattern)
    assert not index


@pytest.mark.parametrize(
    ("pattern", "spot"), [("a/b#", "column 4"), ("a+/b", "column 2"), ("a/#/b", "column 3")]
)
def test_a_bad_pattern_is_refused_with_the_spot(pattern, spot):
    with pytest.raises(InvalidArgument, match=spot):
        check_pattern(pattern)


@pytest.mark.parametrize(
    ("topic", "reason"),
    [
        ("", "empty"),
        ("ü" * 128, "256 bytes"),
        ("a/+", "subscribing"),
        ("$x", "own"),
        ("a\0", "NUL"),
        ("\udcff", "UTF-8"),
        (b"a", "str"),
    ],
)
def test_a_bad_topic_is_refused_with_the_reason(topic, reason):
    with pytest.raises(InvalidArgument, match=reason):
        check_topic(topic)


@given(st.lists(PATTERNS, min_size=8, max_size=8), TOPICS)
def test_matching_and_covering_equal_brute_force(patterns, topic):
    for one, other in product([*patterns, "#", "+/#"], repeat=2):
        assert pattern_matches(one, topic) == matches(one, topic)
        assert pattern_covers(one, other) == (topics_of(one) >= topics_of(other)), (one, other)
