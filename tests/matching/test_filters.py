import operator
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.filters import Condition, Filter
from pubsub_udp.matching.index import SubscriptionIndex

OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
NAMES = st.sampled_from("xy")
STRINGS = ["", "a", "ab", "b"]
CONDITIONS = st.one_of(
    st.builds(Condition, NAMES, st.sampled_from(list(OPERATORS)), st.sampled_from([0, 1, 1.0, 2, *STRINGS])),
    st.builds(Condition, NAMES, st.sampled_from(["=", "!="]), st.booleans()),
    st.builds(Condition, NAMES, st.just("prefix"), st.sampled_from(STRINGS)),
    st.builds(Condition, NAMES, st.just("="), st.none()),
)
FILTERS = st.lists(CONDITIONS, max_size=3).map(Filter)
# These lie at, between and beyond all values that a condition can name. None leaves the attribute out.
WITNESSES = [
    None,
    True,
    False,
    -1,
    0,
    0.5,
    1,
    1.5,
    2,
    3,
    "",
    "0",
    "a",
    "aa",
    "ab",
    "aba",
    "ac",
    "b",
    "ba",
    "c",
]
MESSAGES = [
    {name: value for name, value in zip("xy", pair, strict=True) if value is not None}
    for pair in product(WITNESSES, repeat=2)
]


def holds(condition, attributes):
    name, relation, value = condition
    if name not in attributes or value is None:
        return name in attributes
    actual = attributes[name]
    if any(isinstance(actual, kind) != isinstance(value, kind) for kind in (str, bool)):
        return False
    return actual.startswith(value) if relation == "prefix" else OPERATORS[relation](actual, value)


def matched(where):
    return {
        at for at, message in enumerate(MESSAGES) if all(holds(each, message) for each in where.conditions)
    }


@given(st.lists(FILTERS, min_size=8, max_size=8))
def test_matching_covering_and_overlapping_equal_brute_force(filters):
    truth = {where: matched(where) for where in filters}
    for where in filters:
        assert {at for at, message in enumerate(MESSAGES) if where.matches(message)} == truth[where]
    for one, other in product(filters, repeat=2):
        assert one.covers(other) == (truth[one] >= truth[other]), (str(one), str(other))
        assert one.overlaps(other) == bool(truth[one] & truth[other]), (str(one), str(other))


@given(st.lists(FILTERS, max_size=15))
def test_the_index_equals_brute_force_and_ends_empty(filters):
    index = SubscriptionIndex()
    for number, where in enumerate(filters):
        index.add("t", where, number)
    truth = list(map(matched, filters))
    for group in index.groups_for("t"):
        assert sorted(group) == list(range(len(filters)))
        for at, message in enumerate(MESSAGES):
            found = sorted([*group.unfiltered, *group.filtered(message)])
            assert found == [number for number, wanted in enumerate(truth) if at in wanted]
    for number, where in enumerate(filters):
        index.remove("t", where, number)
    assert not index


@pytest.mark.parametrize("template", ["id = {}", 'kind = "temp" and id = {} and v > 0', "a{} = 7"])
@pytest.mark.plain_only
def test_among_10000_equality_filters_only_the_matching_one_is_tried(template, monkeypatch):
    index, tried = SubscriptionIndex(), []
    for number in range(10_000):
        index.add("#", parse_filter(template.format(number)), number)
    monkeypatch.setattr(Filter, "matches", lambda where, attributes: tried.append(where) or True)
    (group,) = index.groups_for("t")
    assert list(group.filtered({"kind": "temp", "id": 7, "v": 1, "a7": 7})) == [7]
    assert len(tried) == 1


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ('s = "AAPL" and p > 100', 's = "AAPL" and p > 100'),
        ("[s,=,AAPL][p,>,100]", 's = "AAPL" and p > 100'),
        ("[s,=,AAPL], [t,>, +20]", 's = "AAPL" and t > 20'),
        (" [ city , = , New York ] [p,=,*]", 'city = "New York" and p = *'),
        ("[s,=,'1'][zip,prefix,01][ok,!=,TRUE]", 's = "1" and zip prefix "01" and ok != true'),
        ('a==\'x y\' AND b<=-1.5e3 and c PREFIX "\\""', 'a = "x y" and b <= -1500.0 and c prefix "\\""'),
        ('"two words" >= 9007199254740993', '"two words" >= 9007199254740993'),
        ("  ", ""),
    ],
)
def test_both_spellings_are_read(text, canonical):
    assert str(parse_filter(text)) == canonical


@given(
    st.lists(
        st.builds(
            Condition,
            st.text(),
            st.sampled_from(list(OPERATORS)),
            st.text() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
        ),
        max_size=3,
    )
)
def test_a_filter_reads_back_from_its_text(conditions):
    assert parse_filter(str(Filter(conditions))).conditions == tuple(conditions)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("p > ", r"column 5 \(the end\): expected a value"),
        ("p ~ 1", "column 3 .* expected =, !="),
        ("s = AAPL", "column 5 .*quoted"),
        ("a = 1 or b = 2", "column 7 .*no 'or'"),
        ("a = 1 and", "column 10 .*name"),
        ('s = "AAPL', "column 5 .*never closed"),
        ("[s,=,AAPL", "column 10 .*']'"),
        ("[s,=,A] and p = 1", r"column 9 .*'\['"),
        ('s PREF\u0130X "a"', "column 3 .* expected ="),
        ("p > *", "column 5 .*only with ="),
        ("p < true", "column 5 .*boolean"),
        ("p prefix 1", "column 10 .*string"),
        ("p = 1e999", "column 5 .*too large"),
        ("__import__('os').system('true')", "column 11"),
        (" and ".join(["a = 1"] * 65), "at most 64"),
        ("a" * 5000, "limit is 4,096"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_filter_is_refused_at_the_spot(text, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        parse_filter(text)


@given(
    st.lists(
        st.sampled_from([*"[],=<>!*'\"\\ \ud800", "and", "a", "1", "prefix", "1e", "9" * 400]), max_size=12
    ).map("".join)
)
def test_the_parser_raises_nothing_but_invalid_argument(text):
    with suppress(InvalidArgument):
        where = parse_filter(text)
        assert where.covers(where)
