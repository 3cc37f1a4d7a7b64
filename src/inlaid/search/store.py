"""Vectors by model and content, in an SQLite file. Each is committed as it comes."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid import cancellation
from inlaid.errors import InlaidError, one_line

VERSION = 1  # In `PRAGMA user_version`.
TABLES = (
    # `content` is a file's SHA-256; `vector` is little-endian float32.
    """CREATE TABLE IF NOT EXISTS vectors (
    model TEXT NOT NULL, content BLOB NOT NULL, vector BLOB NOT NULL, PRIMARY KEY (model, content)
)""",
    # Spares hashing a file again while its `stamp` stays the same.
    """CREATE TABLE IF NOT EXISTS files (
    path BLOB PRIMARY KEY, stamp TEXT NOT NULL, content BLOB NOT NULL
)""",
)
# One statement, so that it sees an index that another process creates either whole or not at all.
SURVEY = """SELECT
    (SELECT user_version FROM pragma_user_version),
    (SELECT count(*) FROM sqlite_master),
    (SELECT group_concat(name, ' ') FROM pragma_table_info('vectors'))
"""
BUSY_SECONDS = 60  # How long another process may keep the index locked.


def default_location() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "inlaid", "vectors.sqlite")


class VectorStore:
    """The search index. Any number of processes may create, read and write one at once."""

    def __init__(self, location: Path, model: str) -> None:
        """`model` is a key for all that a vector depends on, besides its file."""
        self.location = location
        self._model = model
        self._folder, name = os.path.split(os.path.realpath(location))
        self._names = {name + suffix for suffix in ("", "-wal", "-shm", "-journal")}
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
        given = Path(path)
        return given.name in self._names and os.path.realpath(given.parent) == self._folder

    def content_of(self, path: str, stamp: str) -> bytes | None:
        query = (
            "SELECT content FROM files WHERE path = ? AND stamp = ?"
            " AND typeof(content) = 'blob' AND length(content) = 32"
        )
        row = self._execute(query, _key(path), stamp)
        return row[0] if row else None

    def note_content(self, path: str, stamp: str, content: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", _key(path), stamp, content)

    def get(self, content: bytes) -> NDArray[np.float32] | None:
        """The vector for a content hash: None if there is none, and empty if it is damaged."""
        query = (
            "SELECT CASE WHEN typeof(vector) = 'blob' AND length(vector) % 4 = 0 THEN vector END"
            " FROM vectors WHERE model = ? AND content = ?"
        )
        row = self._execute(query, self._model, content)
        return np.frombuffer(row[0] or b"", "<f4") if row else None

    def put(self, content: bytes, vector: NDArray[np.float32]) -> None:
        row = self._model, content, vector.astype("<f4").tobytes()
        self._execute("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", *row)

    def _prepare(self) -> None:
        version, entries, columns = self._execute(SURVEY)
        if version > VERSION:
            raise InlaidError(
                f"{self.location}: has format {version}, from a later Inlaid or another program; "
                "upgrade, or name another file with --index"
            )
        if (version, entries) == (0, 0):
            self._execute("PRAGMA journal_mode = WAL")
            for statement in ("BEGIN IMMEDIATE", *TABLES, f"PRAGMA user_version = {VERSION}"):
                self._execute(statement)
            self._execute("COMMIT")
        elif (version, columns) != (VERSION, "model content vector"):
            raise InlaidError(f"{self.location}: is another program's database; change --index")
        self._execute("PRAGMA synchronous = NORMAL")  # Survives a kill without waiting on the disk.

    def _execute(self, statement: str, *values: object) -> Any:
        """Run a statement, and return its first row or None.

        A lock is waited for here, since SQLite's own wait cannot be interrupted, and does not
        cover a change of the journal mode.
        """
        deadline = time.monotonic() + BUSY_SECONDS
        with self._explaining():
            while True:
                try:
                    return self._database.execute(statement, values).fetchone()
                except sqlite3.OperationalError as error:
                    if not _is_busy(error) or time.monotonic() > deadline:
                        raise
                cancellation.check()
                time.sleep(0.005)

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


def _key(path: str) -> bytes:
    return os.fsencode(Path(path).absolute())
