"""These functions format text for people, and keep untrusted text from controlling a terminal or a page."""

import re
from typing import Final

# This matches C0 and C1 controls but the tab, line separators, overrides of text direction, and lone
# surrogates.
_ACTIVE: Final = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str | bytes, *, is_name: bool = False) -> str:
    """Escape control characters.

    In a name, also escape all else that has no glyph, since that could make two names look alike.
    """
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    if is_name:
        return "".join(char if char.isprintable() else _spelled_out(char) for char in text)
    return _ACTIVE.sub(lambda found: _spelled_out(found[0]), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _spelled_out(char: str) -> str:
    return char.encode("unicode_escape").decode()
