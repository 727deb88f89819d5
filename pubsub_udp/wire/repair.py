"""Computes repair symbols: linear combinations of recent datagrams, from which a receiver recovers lost ones.

A symbol covers any of the 32 datagram numbers before its own, so the window slides, as in RFC 8681. Each
source is a whole compact datagram, unsealed, behind its length. The arithmetic is that of GF(256), and the
coefficients come from a Cauchy matrix, so any n symbols over the same sources make up for any n of them.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate
from typing import Final

from construct import GreedyBytes, Struct, VarInt

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.varint import decode_varint, encode_varint

WINDOW: Final = 32
LENGTH_SIZE: Final = 2

# Bit i of `covered` stands for the datagram that is i + 1 numbers before this one. It stays readable when
# sealed.
REPAIR: Final = Struct("covered" / VarInt, "symbol" / GreedyBytes)

_POLYNOMIAL: Final = 0x11D
_POWERS: Final = list(
    accumulate(range(254), lambda x, _: x << 1 ^ (_POLYNOMIAL if x & 0x80 else 0), initial=1)
)
_LOGARITHMS: Final = {power: exponent for exponent, power in enumerate(_POWERS)}

# An equation is the coefficients of the unknown datagrams, by number, and their sum.
_Equation = tuple[dict[int, int], bytes]


@cache
def _times(factor: int) -> bytes:
    """Return the table that multiplies each byte by a factor other than 0."""
    return bytes([0] + [_POWERS[(_LOGARITHMS[factor] + _LOGARITHMS[each]) % 255] for each in range(1, 256)])


def _inverse(value: int) -> int:
    return _POWERS[-_LOGARITHMS[value] % 255]


def _coefficient(number: int, source: int) -> int:
    return _inverse(0x80 | (number ^ source) & 0x7F)


def _plus(total: bytes, factor: int, term: bytes) -> bytes:
    added = int.from_bytes(total, "little") ^ int.from_bytes(term.translate(_times(factor)), "little")
    return added.to_bytes(max(len(total), len(term)), "little")


def _framed(datagram: bytes) -> bytes:
    return len(datagram).to_bytes(LENGTH_SIZE) + datagram


def encode_repair(number: int, sources: Mapping[int, bytes]) -> bytes:
    """Return the body of a REPAIR for the datagram with this number."""
    covered, symbol = 0, b""
    for source, datagram in sources.items():
        covered |= 1 << number - source - 1
        symbol = _plus(symbol, _coefficient(number, source), _framed(datagram))
    return encode_varint(covered) + symbol


def decode_repair(number: int, body: bytes) -> tuple[list[int], bytes]:
    """Return the numbers that the symbol covers, and the symbol."""
    try:
        covered, start = decode_varint(body, 0)
    except IndexError:
        raise MalformedPacket("a REPAIR ends before its symbol") from None
    return covered_numbers(number, covered), body[start:]


def covered_numbers(number: int, covered: int) -> list[int]:
    return [number - 1 - bit for bit in range(min(covered.bit_length(), WINDOW)) if covered >> bit & 1]


class SymbolDecoder:
    """Eliminates unknowns one symbol at a time. With empty symbols it tells only what can be recovered."""

    def __init__(self) -> None:
        self._rows: dict[int, _Equation] = {}  # by pivot, which occurs in no other row

    def add(
        self, number: int, covered: Iterable[int], symbol: bytes, known: Mapping[int, bytes]
    ) -> dict[int, bytes]:
        """Return the datagrams that this symbol recovers, by number. `known` are those that have come."""
        terms = {source: _coefficient(number, source) for source in covered}
        if terms.keys() <= known.keys():
            return {}
        for source in terms.keys() & known.keys():
            symbol = _plus(symbol, terms.pop(source), _framed(known[source]))
        rows = self._rows = {
            pivot: row for pivot, row in self._rows.items() if abs(number - pivot) <= 2 * WINDOW
        }
        equation = terms, symbol
        for pivot, row in rows.items():
            equation = _eliminated(equation, pivot, row)
        if not equation[0]:
            return {}
        pivot = min(equation[0])
        scale = _times(_inverse(equation[0][pivot]))
        equation = {source: scale[each] for source, each in equation[0].items()}, equation[1].translate(scale)
        rows |= {other: _eliminated(row, pivot, equation) for other, row in rows.items()} | {pivot: equation}
        solved = {each: rows.pop(each)[1] for each in sorted(rows) if len(rows[each][0]) == 1}
        return {
            each: framed[LENGTH_SIZE:][: int.from_bytes(framed[:LENGTH_SIZE])]
            for each, framed in solved.items()
        }


def _eliminated(equation: _Equation, pivot: int, row: _Equation) -> _Equation:
    if not (factor := equation[0].get(pivot)):
        return equation
    terms, table = dict(equation[0]), _times(factor)
    for source, coefficient in row[0].items():
        terms[source] = terms.get(source, 0) ^ table[coefficient]
    return {source: each for source, each in terms.items() if each}, _plus(equation[1], factor, row[1])
