"""Reads a filter in either spelling: `s = "AAPL" and p > 100`, or `[s,=,AAPL][p,>,100]`."""

import json
import math
import re
from typing import Final, NoReturn

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filters import BARE_NAME, EVERYTHING, Condition, Filter
from pubsub_udp.matching.values import Value

MAX_FILTER_LENGTH: Final = 4096  # characters
MAX_CONDITIONS: Final = 64
_EXCERPT: Final = 20

_SPACE: Final = re.compile(r"\s*")
_OPERATOR: Final = re.compile(r"<=|>=|!=|==|[=<>]|prefix\b", re.IGNORECASE | re.ASCII)
_AND: Final = re.compile(r"and\b", re.IGNORECASE)
_QUOTED: Final = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'""", re.DOTALL)
_WORD: Final = re.compile(r"\S+")
_UP_TO_BRACKET: Final = re.compile(r"[^\[\],]*[^\s\[\],]")
_NUMBER: Final = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_CONSTANTS: Final[dict[str, Value | None]] = {"true": True, "false": False, "*": None}


def parse_filter(text: str | None) -> Filter:
    """Parse a filter. None, or nothing but space, gives the filter that matches everything."""
    if text is None:
        return EVERYTHING
    if not isinstance(text, str):
        raise InvalidArgument(f"a filter must be a str, not {type(text).__name__}")
    if len(text) > MAX_FILTER_LENGTH:
        raise InvalidArgument(f"the filter has {len(text):,} characters; the limit is {MAX_FILTER_LENGTH:,}")
    return parse_written_filter(text)


def parse_written_filter(text: str) -> Filter:
    """Parse a filter of any length, since quotes and escapes can take `str(filter)` past the limit."""
    return Filter(_Parser(text).conditions()) if text.strip() else EVERYTHING


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._token_start = 0

    def conditions(self) -> list[Condition]:
        if surrogate := re.search("[\ud800-\udfff]", self._text):
            self._token_start = surrogate.start()
            self._fail("this is not valid UTF-8")
        bracketed = self._text.lstrip().startswith("[")
        found = [self._condition(bracketed)]
        while self._text[self._position :].strip():
            if bracketed:
                self._accept(",")
            elif not self._take(_AND):
                self._fail("expected 'and'; a filter has no 'or', 'not' or parentheses")
            if len(found) == MAX_CONDITIONS:
                self._fail(f"a filter has at most {MAX_CONDITIONS} conditions")
            found.append(self._condition(bracketed))
        return found

    def _condition(self, bracketed: bool) -> Condition:
        self._punctuation("[", bracketed)
        name = self._string()
        if name is None:
            name = self._take(BARE_NAME) or self._fail("expected an attribute's name")
        self._punctuation(",", bracketed)
        operator = self._take(_OPERATOR) or self._fail("expected =, !=, <, <=, >, >= or prefix")
        operator = operator.lower().replace("==", "=")
        self._punctuation(",", bracketed)
        value = self._value(bracketed, operator)
        if value is None and operator != "=":
            self._fail("* goes only with =")
        if operator == "prefix" and not isinstance(value, str):
            self._fail("prefix takes a string")
        if isinstance(value, bool) and operator not in ("=", "!="):
            self._fail("a boolean goes only with = or !=")
        self._punctuation("]", bracketed)
        return Condition(name, operator, value)

    def _value(self, bracketed: bool, operator: str) -> Value | None:
        if (string := self._string()) is not None:
            return string
        word = self._take(_UP_TO_BRACKET if bracketed else _WORD) or self._fail("expected a value")
        if bracketed and operator == "prefix":
            return word
        if word.lower() in _CONSTANTS:
            return _CONSTANTS[word.lower()]
        if _NUMBER.fullmatch(word):
            number = int(word) if word.lstrip("+-").isdigit() else float(word)
            return number if abs(number) != math.inf else self._fail("the number is too large")
        return word if bracketed else self._fail('expected a number, true, false, * or a "quoted" string')

    def _string(self) -> str | None:
        quoted = self._take(_QUOTED)
        if quoted is None:
            if self._text.startswith(("'", '"'), self._position):
                self._fail("the quote is never closed")
            return None
        try:
            string = str(json.loads(quoted, strict=False)) if quoted[0] == '"' else quoted[1:-1]
            string.encode()
        except ValueError:
            self._fail("the string has a bad escape; write a backslash as \\\\")
        return string

    def _punctuation(self, mark: str, required: bool) -> None:
        if required and not self._accept(mark):
            self._fail(f"expected {mark!r}")

    def _accept(self, mark: str) -> bool:
        return self._take(re.compile(re.escape(mark))) is not None

    def _take(self, token: re.Pattern[str]) -> str | None:
        space = _SPACE.match(self._text, self._position)
        self._position = self._token_start = space.end() if space else self._position
        found = token.match(self._text, self._position)
        if found is None:
            return None
        self._position = found.end()
        return found[0]

    def _fail(self, problem: str) -> NoReturn:
        rest = self._text[self._token_start :]
        spot = repr(rest[:_EXCERPT] + "..." * (len(rest) > _EXCERPT)) if rest else "the end"
        raise InvalidArgument(f"bad filter at column {self._token_start + 1} ({spot}): {problem}")
