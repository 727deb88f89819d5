"""Tell SQLite's errors apart, because damage, a full disk and a failing disk each have their own cure."""

import sqlite3
from typing import Final

_UNREADABLE: Final = (
    sqlite3.SQLITE_IOERR_READ,
    sqlite3.SQLITE_IOERR_SHORT_READ,
    sqlite3.SQLITE_IOERR_CORRUPTFS,
)
# A store's statements break no constraint and are never too big, unless the rows that they meet are damaged.
_DAMAGED: Final = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG)


class Damaged(sqlite3.DatabaseError):
    """The store's own checks have found damage that SQLite did not notice."""


def is_damage(error: BaseException) -> bool:
    """Return whether the error comes from wrong bytes in the file, so that trying again cannot help."""
    return isinstance(error, Damaged) or _code(error) & 0xFF in _DAMAGED


def is_unreadable(error: BaseException) -> bool:
    """Return whether the disk has refused a read, as it does at a bad sector. That may pass."""
    return _code(error) in _UNREADABLE


def is_full(error: BaseException) -> bool:
    return _code(error) == sqlite3.SQLITE_FULL


def reason_of(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0)
