"""Copies SQLite databases that are in use, through SQLite and so under its locks.

Writing such a file directly would corrupt it for its connections. Even reading it would drop this
process's locks on it, because closing any descriptor of a file releases its POSIX locks.
"""

import os
from contextlib import closing, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

JOURNALS = ("-journal", "-wal", "-shm")
_PATIENCE = 0.2  # real seconds to wait for a lock


def file_named(database: str) -> str | None:
    """The file that `sqlite3.connect` would open and may write."""
    if database.startswith("file:"):
        uri = urlsplit(database)
        if {"mode=ro", "mode=memory"} & set(uri.query.split("&")):
            return None
        database = unquote(uri.path)
    return None if database in ("", ":memory:") else database


def file_of(connection: Any) -> str | None:
    import sqlite3

    with suppress(sqlite3.Error):  # It is closed, or tied to another thread.
        cursor = sqlite3.Cursor(connection)
        cursor.row_factory = None
        with closing(cursor):
            path = cursor.execute("PRAGMA database_list").fetchone()[2]
        return os.path.realpath(os.fsdecode(path)) if path else None
    return None


def copy(source: str, target: str) -> bool:
    """Gives `target` the tables of `source`. False if either is not a database."""
    import sqlite3

    def give_up_if_locked(status: int, *_: int) -> None:
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise OSError("the database is locked by a transaction")

    try:
        with (
            closing(sqlite3.connect(source, timeout=_PATIENCE)) as old,
            closing(sqlite3.connect(target, timeout=_PATIENCE)) as new,
        ):
            old.backup(new, progress=give_up_if_locked)
    except sqlite3.OperationalError as error:
        raise OSError(str(error)) from None
    except sqlite3.DatabaseError:
        return False
    return True


def roll_back(connection: Any) -> None:
    import sqlite3

    with suppress(sqlite3.Error):
        connection.rollback()


def close(connection: Any) -> None:
    """Closes a connection from any thread, which `close` refuses to do.

    Calling `__init__` again closes the old file, and ties the connection to the calling thread.
    """
    import sqlite3

    sqlite3.Connection.__init__(connection, ":memory:")
    sqlite3.Connection.close(connection)


def without_suffix(path: str) -> str:
    """The database's path, if this is one of its journals."""
    suffix = next((suffix for suffix in JOURNALS if path.endswith(suffix)), "")
    return path.removesuffix(suffix)


def is_open(connection: Any) -> bool:
    import sqlite3

    try:
        return bool(connection.total_changes >= 0)
    except sqlite3.ProgrammingError:
        return False
