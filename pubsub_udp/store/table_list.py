"""Check the list of tables on the first page. It is the same in every store, so it can be restored."""

import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Final

from pubsub_udp.broker.log.disk_space import PAGE_SIZE
from pubsub_udp.store.errors import Damaged, is_damage
from pubsub_udp.store.rows import Row
from pubsub_udp.store.schema import DATABASE, connect, connect_read_only, create_tables

HEADER_SIZE: Final = 100  # of an SQLite file
MOST_RESTORED: Final = 16  # A page that differs in more bytes may have been laid out anew, as VACUUM does.


def find_restoration(folder: Path, version: int) -> bytes | None:
    """Return what the first page should hold after the header, or None if it is sound.

    Raise an error if it is damaged beyond that cure.
    """
    with closing(connect(":memory:")) as model, closing(connect_read_only(folder)) as database:
        create_tables(model, version)
        expected, found = _listed(model), _listed(database)
        page = model.serialize()[HEADER_SIZE:PAGE_SIZE]
    if expected.items() <= found.items():
        return None
    with (folder / DATABASE).open("rb") as file:
        stored = file.read(PAGE_SIZE)[HEADER_SIZE:]
    if len(stored) == len(page) and 0 < sum(map(int.__ne__, stored, page)) <= MOST_RESTORED:
        return page
    if expected.keys() <= found.keys():
        return None
    raise Damaged("the list of its tables is damaged")


def restore(folder: Path, page: bytes) -> None:
    with (folder / DATABASE).open("r+b", buffering=0) as file:
        file.seek(HEADER_SIZE)
        file.write(page)
        os.fsync(file.fileno())


def _listed(database: sqlite3.Connection) -> dict[Row, object]:
    """Return the first page of each table and index, by its definition."""
    try:
        rows = database.execute("SELECT rootpage, type, name, tbl_name, sql FROM sqlite_master").fetchall()
    except UnicodeDecodeError:  # SQLite's complaint quotes the damaged text
        return {}
    except sqlite3.Error as error:
        if not is_damage(error):
            raise
        return {}
    # Python's own idea of white space is wider than SQLite's.
    return {(*names, re.sub(r"[ \n]", "", str(sql))): first_page for first_page, *names, sql in rows}
