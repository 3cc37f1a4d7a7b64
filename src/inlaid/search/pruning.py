"""Removes from an index what it holds of files that are gone."""

import os
from pathlib import Path

from inlaid.search.database import Database
from inlaid.search.store import keys_of

_ORPHANED = "content NOT IN (SELECT content FROM files)"


def prune(index: Database, folder: str | None = None) -> int:
    """Forgets the files that no longer exist, in `folder` or anywhere, and returns how many. What
    was made of a content that no remaining file has is removed, and its space given back."""
    # The keys of a folder's files begin as that of a file "x" in it would.
    prefix = keys_of([str(Path(folder, "x"))])[0].removesuffix(b"x") if folder else b""
    paths = [path for (path,) in index.rows("SELECT path FROM files") if path.startswith(prefix)]
    gone = [path for path in paths if _is_gone(path)]
    with index.transaction():
        for path in gone:
            index.rows("DELETE FROM files WHERE path = ?", path)
        index.rows(f"DELETE FROM vectors WHERE {_ORPHANED}")
        index.rows(f"DELETE FROM kinds WHERE {_ORPHANED}")
        for (job,) in index.rows(f"SELECT id FROM jobs WHERE {_ORPHANED}"):
            remove_job(index, job)
        index.rows("INSERT INTO places (places) VALUES ('optimize')")  # Or its words would stay.
    index.rows("VACUUM")
    return len(gone)


def remove_job(index: Database, job: int) -> None:
    for first, count in index.rows("SELECT first, count FROM blocks WHERE job = ?", job):
        index.rows("DELETE FROM places WHERE rowid >= ? AND rowid < ?", first, first + count)
    index.rows("DELETE FROM blocks WHERE job = ?", job)
    index.rows("DELETE FROM jobs WHERE id = ?", job)


def _is_gone(path: bytes) -> bool:
    """Whether a file no longer exists. One that only cannot be reached or read is not gone."""
    try:
        os.stat(path)  # noqa: PTH116 (takes bytes)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
