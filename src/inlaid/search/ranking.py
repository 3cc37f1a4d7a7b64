"""Scores files, and embeds only those whose content the store does not know."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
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


class Ranking(NamedTuple):
    matches: list[tuple[float, str]]  # Cosine and path, best first.
    embedded: int


class _File(NamedTuple):
    path: str
    stamp: str
    content: bytes


def rank(
    query: NDArray[np.float32],
    paths: Sequence[str],
    open_media: Callable[[str], Media],
    embedder: Embedder,
    store: VectorStore,
    skip: Skip,
) -> Ranking:
    report = progress.callback.get()
    files: list[_File] = []
    for done, path in enumerate(paths):
        report("Looking", done, len(paths))
        try:
            files.append(_identify(path, store, open_media))
        except InputError as error:
            skip(error)

    scores: dict[bytes, float] = {}  # By content.
    unknown: dict[bytes, list[_File]] = {}
    damaged: list[str] = []
    for file in files:
        vector = store.get(file.content)
        if vector is not None and _is_unit(vector, len(query)):
            scores[file.content] = float(vector @ query)
        else:
            unknown.setdefault(file.content, []).append(file)
            damaged += [] if vector is None else [file.path]
    if damaged:
        others = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
        notices.warn(
            f"{store.location}: holds a damaged vector for {damaged[0]}{others}; embedding again"
        )

    known = len(scores)
    firsts = [copies[0] for copies in unknown.values()]
    sources = [(file.path, partial(open_media, file.path)) for file in firsts]
    for index, vector in vectors_of(sources, embedder, skip):
        path, stamp, content = firsts[index]
        if _stamp(path) == stamp:  # Or the vector may be of other bytes than were hashed.
            store.put(content, vector)
        scores[content] = float(vector @ query)
    for content, (first, *copies) in unknown.items():
        for copy in copies if content not in scores else ():
            skip(InputError(f"{copy.path}: is the same as {first.path}"))

    matches = [(scores[file.content], file.path) for file in files if file.content in scores]
    return Ranking(sorted(matches, key=lambda match: -match[0]), len(scores) - known)


def _is_unit(vector: NDArray[np.float32], dimensions: int) -> bool:
    """Whether a stored vector is intact: it has this many dimensions, and a norm of 1."""
    with np.errstate(all="ignore"):
        return len(vector) == dimensions and bool(abs(np.linalg.norm(vector) - 1) < 1e-3)


def _identify(path: str, store: VectorStore, open_media: Callable[[str], Media]) -> _File:
    stamp = _stamp(path)
    if not (content := store.content_of(path, stamp)):
        open_media(path)  # What is no media is refused before it is read to its end.
        try:
            with Path(path).open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise unreadable(error) from None
        store.note_content(path, stamp, content)
    return _File(path, stamp, content)


def _stamp(path: str) -> str:
    """A file's size, times and inode. Except on Windows, no write can leave them the same."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
