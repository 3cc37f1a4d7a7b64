"""Files' hashes, and their vectors by model and content. Each is committed as it comes."""

import os
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import cache
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from inlaid.search.database import Database

LOOKUP_COST = 4  # To look one vector up takes as long as to read this many in the file's order.
_IS_HASH = "typeof(content) = 'blob' AND length(content) = 32"
_VECTOR = "CASE WHEN typeof(vector) = 'blob' AND length(vector) % 4 = 0 THEN vector ELSE x'' END"


def default_location() -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(folder, "inlaid", "vectors.sqlite")


class VectorStore(Database):
    def __init__(self, location: Path, model: str) -> None:
        """`model` is a key for all that a vector depends on, besides its file."""
        super().__init__(location)
        self._model = model

    def of(self, model: str) -> "VectorStore":
        """The same open index, for another model's vectors."""
        other = copy(self)
        other._model = model
        return other

    def content_of(self, path: str, stamp: str) -> bytes | None:
        ((noted, content),) = self.noted([path])
        return content if noted == stamp else None

    def noted(self, paths: Sequence[str]) -> list[tuple[str | None, bytes]]:
        """For each path, the stamp that it had when it was hashed, if it was, and that hash."""
        keys = keys_of(paths)
        query = f"SELECT path, stamp, content FROM files WHERE path BETWEEN ? AND ? AND {_IS_HASH}"
        rows = self.rows(query, min(keys), max(keys)) if keys else []
        known = {row[0]: row[1:] for row in rows}
        return list(map(known.get, keys, repeat((None, b""))))

    def note_content(self, path: str, stamp: str, content: bytes) -> None:
        self.rows("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", *keys_of([path]), stamp, content)

    def get(self, content: bytes) -> NDArray[np.float32] | None:
        """The vector for a content hash: None if there is none, and empty if it is damaged."""
        query = f"SELECT {_VECTOR} FROM vectors WHERE model = ? AND content = ?"
        row = self.row(query, self._model, content)
        return np.frombuffer(row[0], "<f4") if row else None

    def get_many(self, contents: Collection[bytes]) -> Iterator[list[tuple[int, bytes, bytes]]]:
        """Yield lists of (row id, hash, vector's bytes), for those of the hashes that have a
        vector. `contents` should be a set or a dict."""
        query = f"SELECT rowid, content, {_VECTOR} FROM vectors WHERE"
        (stored,) = self.row("SELECT total(last) FROM (SELECT max(rowid) AS last FROM vectors)")
        if len(contents) * LOOKUP_COST < stored:
            return self.among(f"{query} model = ? AND content IN", list(contents), self._model)
        every = self.scan(f"{query} +model = ?", self._model)  # The plus rules out the index.
        return ([row for row in rows if row[1] in contents] for rows in every)

    def having(self, contents: Sequence[bytes]) -> set[bytes]:
        query = "SELECT content FROM vectors WHERE model = ? AND content IN"
        return {content for rows in self.among(query, contents, self._model) for (content,) in rows}

    def put(self, content: bytes, vector: NDArray[np.float32]) -> None:
        row = self._model, content, vector.astype("<f4").tobytes()
        self.rows("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", *row)


def keys_of(paths: Sequence[str]) -> list[bytes]:
    """The bytes of each absolute path. pathlib is slow, so it sees each folder once."""

    @cache
    def absolute(folder: str, slash: str) -> str:
        return str(Path(folder + slash, "x").absolute())[:-1]

    parts = (path.rpartition(os.sep) for path in paths)
    joined = "\0".join([absolute(folder, slash) + name for folder, slash, name in parts])
    return os.fsencode(joined).split(b"\0") if paths else []
