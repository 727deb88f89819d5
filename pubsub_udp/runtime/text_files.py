"""Read the small files that people write by hand, however their editor saved them."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Collection
from typing import Any, Final

from pubsub_udp.errors import ConfigError
from pubsub_udp.runtime.recorder import FilePath

MAX_SIZE: Final = 1 << 20


def read_text(path: FilePath, expected: str, max_size: int = MAX_SIZE) -> str:
    """Return the file's text with LF line endings. `expected` says what the file should be, for errors."""
    try:
        with open(path, "rb") as file:
            content = file.read(max_size + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    if len(content) > max_size:
        raise ConfigError(f"{os.fspath(path)} is over {max_size >> 20} MiB, so it is not {expected}")
    # Windows editors add a byte order mark, and PowerShell writes UTF-16.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ConfigError(f"{os.fspath(path)}: line {line} is not UTF-8; save the file as UTF-8") from None


def parse_toml(text: str, path: FilePath, may_quote: bool = True) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        quoted = _quote_line(text, str(error)) if may_quote else ""
        raise ConfigError(f"{os.fspath(path)} is not valid TOML: {error}{quoted}") from None
    except ValueError:  # Python refuses to read an integer of over 4,300 digits
        number = re.search(r"[\d_]{600,}", text)
        line = text.count("\n", 0, number.start() if number else 0) + 1
        raise ConfigError(f"{os.fspath(path)}: the number in line {line} has too many digits") from None


def suggestion(word: str, known: Collection[str]) -> str:
    """Return a hint for an unknown word: the closest known one, or else all of them."""
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"did you mean {close[0]!r}?" if close else f"there are {', '.join(sorted(known))}"


def _quote_line(text: str, complaint: str) -> str:
    """Return the faulty line for an error message, since tomllib gives only its number."""
    found = re.search(r"at line (\d+)", complaint)
    lines = text.splitlines() or [""]
    line = lines[min(int(found[1]), len(lines)) - 1 if found else -1].strip()[:80]
    # A key file may be given by mistake, and must not be quoted.
    return "" if "[[key]]" in text else f": {line}"
