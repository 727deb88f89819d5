from itertools import combinations
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.wire.repair import LENGTH_SIZE, REPAIR, WINDOW, SymbolDecoder, decode_repair, encode_repair


def sources_at(numbers, random):
    """Some sources end with zeros, which only a source's length tells from the padding."""
    return {each: random.randbytes(random.randrange(1, 60)) + bytes(random.randrange(3)) for each in numbers}


def recovered(symbols, known):
    """`symbols` are bodies by their datagrams' numbers."""
    decoder, found = SymbolDecoder(), {}
    for number, body in symbols.items():
        found |= decoder.add(number, *decode_repair(number, body), known | found)
    return found


@given(st.integers(WINDOW + 1, 2**50), st.sets(st.integers(1, WINDOW), min_size=1))
def test_a_repair_agrees_with_construct(number, distances):
    sources = sources_at([number - distance for distance in distances], Random(number))
    body = encode_repair(number, sources)
    parsed = REPAIR.parse(body)
    assert parsed.covered == sum(1 << distance - 1 for distance in distances)
    assert len(parsed.symbol) == LENGTH_SIZE + max(map(len, sources.values()))
    assert decode_repair(number, body) == (sorted(sources, reverse=True), parsed.symbol)


@pytest.mark.parametrize("start", [1, 122, 2**32 - 3])  # the coefficients repeat after 128 numbers
def test_every_choice_of_n_symbols_recovers_every_choice_of_n_sources(start):
    sources = sources_at(range(start, start + 5), Random(start))
    symbols = {number: encode_repair(number, sources) for number in range(start + 5, start + 9)}
    for count in range(1, 5):
        for lost in combinations(sources, count):
            known = {number: data for number, data in sources.items() if number not in lost}
            for chosen in combinations(symbols.items(), count):
                assert recovered(dict(chosen), known) == {number: sources[number] for number in lost}
                assert recovered(dict(chosen[1:]), known) == {}


@given(st.integers(1, 2**40), st.permutations(range(WINDOW // 2)), st.integers(1, WINDOW // 2))
def test_many_symbols_in_any_order_recover_as_many_sources(start, order, count):
    sources = sources_at(range(start, start + len(order)), Random(start))
    known = {start + place: sources[start + place] for place in order[count:]}
    numbers = [start + len(order) + place for place in order[-count:]]
    found = recovered({number: encode_repair(number, sources) for number in numbers}, known)
    assert (len(found), known | found) == (count, sources)


def test_symbols_over_different_windows_recover_together_what_neither_can():
    sources = sources_at([1, 2, 3, 5, 6], Random(0))
    early = encode_repair(4, {number: sources[number] for number in (1, 2, 3)})
    late = encode_repair(7, {number: sources[number] for number in (3, 5, 6)})
    known = {number: sources[number] for number in (2, 5, 6)}
    assert recovered({4: early}, known) == {}
    assert recovered({4: early, 7: late}, known) == {1: sources[1], 3: sources[3]}


@pytest.mark.parametrize("seed", range(3))
def test_a_sliding_window_recovers_nearly_all_of_a_long_lossy_stream_and_nothing_wrongly(seed):
    """Every third datagram is a symbol, and one datagram in ten is lost."""
    random, decoder, outline = Random(seed), SymbolDecoder(), SymbolDecoder()
    sources, known, repaired = sources_at([each for each in range(1, 1500) if each % 3], random), {}, 0
    for number in range(1, 1500):
        if random.random() < 0.1:
            continue
        if number in sources:
            known[number] = sources[number]
            continue
        window = {each: sources[each] for each in range(number - WINDOW, number) if each in sources}
        covered, symbol = decode_repair(number, encode_repair(number, window))
        found = decoder.add(number, covered, symbol, known)
        assert (
            outline.add(number, covered, b"", dict.fromkeys(covered & known.keys(), b"")).keys()
            == found.keys()
        )
        known |= found
        repaired += len(found)
    assert known.items() <= sources.items()
    assert repaired > 70 and len(sources) - len(known) <= 2
