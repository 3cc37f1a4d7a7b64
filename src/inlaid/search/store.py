"""Vectors by model and content, in an SQLite file. Each is committed as it comes."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import InlaidError, one_line

VERSION = 1  # In `PRAGMA user_version`.
SCHEMA = f"""
BEGIN IMMEDIATE;
-- `content` is a file's SHA-256; `vector` is little-endian float32.
CREATE TABLE IF NOT EXISTS vectors (
    model TEXT NOT NULL, content BLOB NOT NULL, vector BLOB NOT NULL, PRIMARY KEY (model, content)
);
-- Spares hashing a file again while its `stamp` stays the same.
CREATE TABLE IF NOT EXISTS files (
    path BLOB PRIMARY KEY, stamp TEXT NOT NULL, content BLOB NOT NULL
);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def default_location() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "inlaid", "vectors.sqlite")


class VectorStore:
    def __init__(self, location: Path, model: str) -> None:
        """`model` stands for all that a vector depends on, besides its file."""
        self._location = location
        self._model = model
        with self._explaining():
            location.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(location, timeout=60, isolation_level=None)
        try:
            self._prepare()
        except InlaidError:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def content_of(self, path: str, stamp: str) -> bytes | None:
        query = "SELECT content FROM files WHERE path = ? AND stamp = ?"
        return self._first(query, _key(path), stamp)

    def note_content(self, path: str, stamp: str, content: bytes) -> None:
        self._first("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", _key(path), stamp, content)

    def get(self, content: bytes) -> NDArray[np.float32] | None:
        query = "SELECT vector FROM vectors WHERE model = ? AND content = ?"
        stored = self._first(query, self._model, content)
        return None if stored is None else np.frombuffer(stored, "<f4")

    def put(self, content: bytes, vector: NDArray[np.float32]) -> None:
        row = self._model, content, vector.astype("<f4").tobytes()
        self._first("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", *row)

    def _prepare(self) -> None:
        if (version := self._first("PRAGMA user_version")) > VERSION:
            raise InlaidError(
                f"{self._location}: has format {version}, from a later Inlaid; upgrade, or name "
                "another file with --index"
            )
        if not version and self._first("SELECT count(*) FROM sqlite_master"):
            raise InlaidError(f"{self._location}: is another program's database; change --index")
        if not version:
            self._first("PRAGMA journal_mode = WAL")
            with self._explaining():
                self._database.executescript(SCHEMA)
        self._first("PRAGMA synchronous = NORMAL")  # Survives a kill without waiting on the disk.

    def _first(self, query: str, *values: object) -> Any:
        with self._explaining():
            row = self._database.execute(query, values).fetchone()
        return row[0] if row else None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise InlaidError(
                f"{self._location}: cannot keep vectors there ({one_line(error)}); delete it if "
                "it is damaged, or name another file with --index"
            ) from None


def _key(path: str) -> bytes:
    return os.fsencode(Path(path).absolute())
