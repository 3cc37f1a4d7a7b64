"""The index's SQLite file: its tables, their migrations, and its locks."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from inlaid import cancellation
from inlaid.errors import InlaidError, one_line

# The statements that lead to each version, from the one before. A file's `content` is its SHA-256,
# and vectors are little-endian float32.
MIGRATIONS = (
    (
        """CREATE TABLE vectors (
    model TEXT NOT NULL, content BLOB NOT NULL, vector BLOB NOT NULL, PRIMARY KEY (model, content)
)""",
        # Spares hashing a file again while its `stamp` stays the same.
        "CREATE TABLE files (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, content BLOB NOT NULL)",
    ),
    (
        # `amount` is in seconds, pages or bytes.
        """CREATE TABLE kinds (
    content BLOB PRIMARY KEY, kind TEXT NOT NULL, amount REAL NOT NULL
) WITHOUT ROWID""",
        # The places of one file by one `recipe`. `cursor` says where to go on, or is -1 at the end.
        """CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, recipe BLOB NOT NULL, content BLOB NOT NULL, cursor INTEGER NOT NULL,
    UNIQUE (recipe, content)
)""",
        # The vectors of `count` places, whose row ids begin at `first`.
        """CREATE TABLE blocks (
    first INTEGER PRIMARY KEY, count INTEGER NOT NULL, job INTEGER NOT NULL, vectors BLOB NOT NULL
)""",
        "CREATE INDEX blocks_by_job ON blocks (job)",
        """CREATE VIRTUAL TABLE places USING fts5 (
    text, start UNINDEXED, end UNINDEXED, page UNINDEXED, line UNINDEXED,
    tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
)""",
    ),
)
VERSION = len(MIGRATIONS)  # In `PRAGMA user_version`.
# One statement, so that it sees an index that another process creates either whole or not at all.
SURVEY = """SELECT
    (SELECT user_version FROM pragma_user_version),
    (SELECT count(*) FROM sqlite_master),
    (SELECT group_concat(name, ' ') FROM pragma_table_info('vectors'))
"""
BUSY_SECONDS = 60  # How long another process may keep the index locked.
KEYS_AT_ONCE = 200
# The file is mapped: a vector fills a page, and a system call for each would take twice as long.
MAPPED_BYTES = 1 << 31


class Database:
    """Any number of processes may create, read and write one at once."""

    def __init__(self, location: Path) -> None:
        self.location = location
        self._folder, name = os.path.split(os.path.realpath(location))
        self._names = tuple(name + suffix for suffix in ("", "-wal", "-shm", "-journal"))
        with self._explaining():
            location.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if location.is_file() and location.stat().st_size == 1:  # SQLite takes it for empty.
                raise sqlite3.DatabaseError("file is not a database")
            self._database = sqlite3.connect(location, timeout=0, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def owns(self, path: str) -> bool:
        """Whether this is one of the index's files. To open and close one would drop its locks."""
        if not path.endswith(self._names):
            return False
        given = Path(path)
        return given.name in self._names and os.path.realpath(given.parent) == self._folder

    def rows(self, statement: str, *values: object) -> list[Any]:
        """Runs a statement.

        A lock is waited for here, since SQLite's own wait cannot be interrupted, and does not
        cover a change of the journal mode.
        """
        deadline = time.monotonic() + BUSY_SECONDS
        with self._explaining():
            while True:
                try:
                    return self._database.execute(statement, values).fetchall()
                except sqlite3.OperationalError as error:
                    if not _is_busy(error) or time.monotonic() > deadline:
                        raise
                cancellation.check()
                time.sleep(0.005)

    def row(self, statement: str, *values: object) -> Any:
        """The first row, or None."""
        return next(iter(self.rows(statement, *values)), None)

    def among(
        self, statement: str, keys: Sequence[object], *values: object, step: int = KEYS_AT_ONCE
    ) -> Iterator[list[Any]]:
        """The rows of a statement that ends in `IN`, for a few of the `keys` at a time."""
        for first in range(0, len(keys), step):
            some = keys[first : first + step]
            yield self.rows(f"{statement} ({','.join('?' * len(some))})", *values, *some)

    def scan(self, statement: str, *values: object) -> Iterator[list[Any]]:
        """The rows of a statement that ends in `WHERE ...`, and whose first column is `rowid`, a
        few at a time and in the order of the file. No lock is held between them."""
        after = 0
        query = f"{statement} AND rowid > ? ORDER BY rowid LIMIT {KEYS_AT_ONCE}"
        while rows := self.rows(query, *values, after):
            after = rows[-1][0]
            yield rows

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.rows("BEGIN IMMEDIATE")
        try:
            yield
            self.rows("COMMIT")
        finally:
            self._database.rollback()

    def _prepare(self) -> None:
        if (version := self._version()) < VERSION:
            if not version:
                self.rows("PRAGMA journal_mode = WAL")
            with self.transaction():  # Another process may have been first.
                for statements in MIGRATIONS[self._version() :]:
                    for statement in statements:
                        self.rows(statement)
                self.rows(f"PRAGMA user_version = {VERSION}")
        self.rows("PRAGMA synchronous = NORMAL")  # Survives a kill without waiting on the disk.
        self.rows(f"PRAGMA mmap_size = {MAPPED_BYTES}")

    def _version(self) -> int:
        version, entries, columns = self.row(SURVEY)
        if version > VERSION:
            raise InlaidError(
                f"{self.location}: has format {version}, from a later Inlaid or another program; "
                "upgrade, or name another file with --index"
            )
        if (version, entries) != (0, 0) and (version < 1 or columns != "model content vector"):
            raise InlaidError(f"{self.location}: is another program's database; change --index")
        return version

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            is_damaged = _code_of(error) == sqlite3.SQLITE_CORRUPT
            raise InlaidError(
                f"{self.location}: cannot keep vectors there ({one_line(error)}); "
                f"{'delete it, or ' * is_damaged}name another file with --index"
            ) from None


def _is_busy(error: Exception) -> bool:
    return _code_of(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def _code_of(error: Exception) -> int:
    """SQLite's primary result code, or 0 for another error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
