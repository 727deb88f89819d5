"""A typed line is split here into a command word and its arguments."""

import json
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Final, NamedTuple

from pubsub_udp.errors import InvalidArgument

_QUOTED: Final = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')(?:\s|$)""")


class Interrupted(Exception):
    """The user pressed Ctrl-C at a prompt."""


class Word(NamedTuple):
    name: str
    arguments: Sequence[str]  # none, a topic, or a topic and a message
    meaning: str
    action: Callable[..., Awaitable[None]]

    @property
    def usage(self) -> str:
        return " ".join((self.name, *(argument.lower() for argument in self.arguments)))


def find_word(typed: str, words: Sequence[Word]) -> Word:
    """Return the first command word that starts with what was typed."""
    for word in words:
        if word.name.startswith(typed.upper().replace("?", "HELP").replace("EXIT", "QUIT")):
            return word
    raise InvalidArgument(f"there is no command {typed!r}; try {', '.join(word.name for word in words)}")


def split_arguments(word: Word, rest: str, own_topics: Collection[str]) -> list[str]:
    """Return as many of the word's arguments as the line has. The last one is all the rest of the line."""
    rest = rest.lstrip()
    if not rest:
        return []
    if not word.arguments:
        raise InvalidArgument(f"{word.name} takes nothing after it")
    if quoted := _QUOTED.match(rest):
        topic, remainder = _unquote(quoted[1]), rest[quoted.end() :]
        if len(word.arguments) == 1 and remainder.strip():
            raise InvalidArgument(f"{word.name} takes one topic")
    elif rest[0] in "\"'":
        raise InvalidArgument("the topic's quote is not closed")
    elif len(word.arguments) == 1:
        topic, remainder = rest.rstrip(), ""
    else:
        known = (name for name in own_topics if f"{rest} ".startswith(f"{name} "))
        topic = max(known, key=len, default=rest.split()[0])
        remainder = rest[len(topic) + 1 :]
    return [topic, remainder] if remainder.strip() else [topic]


def quote(topic: str) -> str:
    return json.dumps(topic, ensure_ascii=False) if " " in topic or topic[0] in "\"'" else topic


def _unquote(quoted: str) -> str:
    return re.sub(r"\\(.)", r"\1", quoted[1:-1]) if quoted[0] == '"' else quoted[1:-1]
