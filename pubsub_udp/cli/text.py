"""Text for people. That of others is kept from acting on a terminal."""

import re
from typing import Final

# C0 and C1 controls but the tab, line separators, overrides of text direction, and lone surrogates.
_ACTIVE: Final = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str | bytes) -> str:
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
