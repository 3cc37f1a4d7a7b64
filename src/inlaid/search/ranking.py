"""Scores files, and embeds only those whose content the store does not know."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid import notices, progress
from inlaid.errors import InputError
from inlaid.media import Media
from inlaid.search.files import Skip, unreadable, vectors_of
from inlaid.search.store import VectorStore
from inlaid.tasks.embed import Embedder

Floats = NDArray[np.float32]


class Ranking(NamedTuple):
    matches: list[tuple[float, str]]  # Cosine and path, best first.
    embedded: int


class File(NamedTuple):
    path: str
    stamp: str
    content: bytes

    @property
    def has_changed(self) -> bool:
        """Whether the file was written after it was hashed."""
        return _stamp(self.path) != self.stamp


class Cosines(NamedTuple):
    files: list[File]
    values: Floats  # [files, queries]
    embedded: int


def rank(
    query: Floats,
    paths: Sequence[str],
    open_media: Callable[[str], Media],
    embedder: Embedder,
    store: VectorStore,
    skip: Skip,
) -> Ranking:
    known = identify(paths, store, open_media, skip)
    files, values, embedded = cosines(query[None], known, open_media, embedder, store, skip)
    order = (-values[:, 0]).argsort(kind="stable")
    names = np.array([file.path for file in files], object)[order]
    return Ranking(list(zip(values[order, 0].tolist(), names.tolist(), strict=True)), embedded)


def identify(
    paths: Sequence[str], store: VectorStore, check: Callable[[str], object], skip: Skip
) -> list[File]:
    """Find each file's hash. Before a new file is hashed, `check` may refuse it for its kind."""
    report, files = progress.callback.get(), []
    for done, (path, (noted, content)) in enumerate(zip(paths, store.noted(paths), strict=True)):
        if (stamp := _stamp(path)) != noted:
            report("Looking", done, len(paths))
            try:
                check(path)
                store.note_content(path, stamp, content := _hash(path))
            except InputError as error:
                skip(error)
                continue
        files.append(File(path, stamp, content))
    return files


def cosines(
    queries: Floats,
    files: Sequence[File],
    open_media: Callable[[str], Media],
    embedder: Embedder,
    store: VectorStore,
    skip: Skip,
) -> Cosines:
    """Score the files against each query. One without a stored vector is embedded, or skipped."""
    firsts = {file.content: file for file in reversed(files)}
    rows: dict[bytes, int] = {}  # By content, its row among `found`.
    found, damaged = [np.empty((0, len(queries)), np.float32)], []
    size = 4 * queries.shape[1]
    for some in store.get_many(firsts):
        joined = b"".join([data if len(data) == size else bytes(size) for _, _, data in some])
        vectors = np.frombuffer(joined, "<f4").reshape(len(some), size // 4)
        intact = are_unit(vectors)
        rows.update(zip([row[1] for row in compress(some, intact)], count(len(rows))))
        damaged += [firsts[some[index][1]].path for index in np.flatnonzero(~intact)]
        found.append(products(vectors, queries)[intact])
    if damaged:
        others = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
        notices.warn(
            f"{store.location}: holds a damaged vector for {min(damaged)}{others}; embedding again"
        )

    known = len(rows)
    missing = [file for file in files if file.content not in rows] if known < len(firsts) else []
    new = [file for file in missing if file is firsts[file.content]]
    sources = [(file.path, partial(open_media, file.path)) for file in new]
    for index, vector in vectors_of(sources, embedder, skip):
        if not new[index].has_changed:
            store.put(new[index].content, vector)
        rows[new[index].content] = len(rows)
        found.append(products(vector[None], queries))
    for file in missing:
        if file.content not in rows and file is not (first := firsts[file.content]):
            skip(InputError(f"{file.path}: is the same as {first.path}"))

    scored = [file for file in files if file.content in rows] if missing else list(files)
    values = np.concatenate(found)[[rows[file.content] for file in scored]]
    return Cosines(scored, values, len(rows) - known)


def products(vectors: Floats, queries: Floats) -> Floats:
    """`vectors @ queries.T`, with sums that do not vary with the number of vectors."""
    with np.errstate(all="ignore"):  # A damaged vector may overflow.
        return np.vecdot(vectors[:, None], queries)


def are_unit(vectors: Floats) -> NDArray[np.bool_]:
    """Which stored vectors are intact, and so have a norm of 1."""
    with np.errstate(all="ignore"):
        return abs(np.einsum("ij,ij->i", vectors, vectors) - 1) < 2e-3


def _hash(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise unreadable(error) from None


def _stamp(path: str) -> str:
    """A file's size, times and inode. Except on Windows, no write can leave them the same."""
    try:
        status = os.stat(path)  # noqa: PTH116 (three times as fast)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
