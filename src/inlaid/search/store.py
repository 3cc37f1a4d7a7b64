"""Files' hashes, and their vectors by model and content. Each is committed as it comes."""

import os
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from inlaid.search.database import Database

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
        known = {key: (stamp, content) for key, stamp, content in rows}
        return [known.get(key, (None, b"")) for key in keys]

    def note_content(self, path: str, stamp: str, content: bytes) -> None:
        self.rows("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", *keys_of([path]), stamp, content)

    def get(self, content: bytes) -> NDArray[np.float32] | None:
        """The vector for a content hash: None if there is none, and empty if it is damaged."""
        (rows,) = self.get_many([content])
        return np.frombuffer(rows[0][1], "<f4") if rows else None

    def get_many(self, contents: Sequence[bytes]) -> Iterator[list[tuple[bytes, bytes]]]:
        """Those of the hashes that have a vector, each with its bytes, a few at a time."""
        query = f"SELECT content, {_VECTOR} FROM vectors WHERE model = ? AND content IN"
        return self.among(query, contents, self._model)

    def having(self, contents: Sequence[bytes]) -> set[bytes]:
        query = "SELECT content FROM vectors WHERE model = ? AND content IN"
        return {content for rows in self.among(query, contents, self._model) for (content,) in rows}

    def put(self, content: bytes, vector: NDArray[np.float32]) -> None:
        row = self._model, content, vector.astype("<f4").tobytes()
        self.rows("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", *row)


def keys_of(paths: Sequence[str]) -> list[bytes]:
    """The bytes of each absolute path. pathlib is slow, so it sees each folder once."""

    @cache
    def key_of(folder: str) -> bytes:
        return os.fsencode(Path(folder, "x").absolute())[:-1]

    parts = (path.rpartition(os.sep) for path in paths)
    return [key_of(folder + slash) + os.fsencode(name) for folder, slash, name in parts]
