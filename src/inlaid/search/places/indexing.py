"""Brings the index up to date with a folder's files."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cache

import numpy as np

from inlaid import progress
from inlaid.errors import InputError
from inlaid.search.files import Skip, named
from inlaid.search.places import extraction
from inlaid.search.places.extraction import Found
from inlaid.search.places.models import Models
from inlaid.search.places.store import DONE, PlaceStore
from inlaid.search.ranking import File, identify
from inlaid.search.store import VectorStore

Announce = Callable[[Counter[str], Counter[str]], None]  # By kind, the files and amounts to do.

# Each way of finding places, and the kinds of file that it applies to.
KINDS = {
    "seen": ("video", "silent video"),
    "said": ("video", "sound"),
    "written": ("document", "text"),
}


class Indexer:
    def __init__(
        self, paths: Sequence[str], index: VectorStore, models: Models, skip: Skip
    ) -> None:
        """Finds each file's content and kind. Only files that have changed are opened."""
        self._index, self._models, self._skip = index, models, skip
        kind_of = cache(extraction.kind_of)
        self.copies: defaultdict[bytes, list[File]] = defaultdict(list)
        for file in identify(paths, index, kind_of, skip):
            self.copies[file.content].append(file)
        found = index.among("SELECT * FROM kinds WHERE content IN", list(self.copies))
        self._kinds = {content: (kind, amount) for rows in found for content, kind, amount in rows}
        self._by_kind: defaultdict[str, list[File]] = defaultdict(list)
        for content, (file, *_) in self.copies.items():
            if content not in self._kinds:
                try:
                    self._kinds[content] = own = kind_of(file.path)
                except InputError as error:
                    skip(error)
                    continue
                index.rows("INSERT OR REPLACE INTO kinds VALUES (?, ?, ?)", content, *own)
            self._by_kind[self._kinds[content][0]].append(file)

    def files(self, *kinds: str) -> list[File]:
        """The files of those kinds, without copies."""
        return [file for kind in kinds for file in self._by_kind[kind]]

    def store(self, how: str) -> PlaceStore:
        recipe = how, self._models.space_of(how).key, self._models.source_of(how)
        return PlaceStore(self._index, hashlib.sha256(repr(recipe).encode()).digest())

    def update(self, ways: list[str], announce: Announce) -> int:
        """Indexes all but pictures, and returns how many files were not yet indexed."""
        jobs = []
        for how in reversed(ways):  # The quickest first.
            files = self.files(*KINDS[how])
            cursors = self.store(how).cursors([file.content for file in files])
            jobs += [(how, file, cursors.get(file.content, 0)) for file in files]
        jobs = [job for job in jobs if job[2] != DONE]
        due = {file.content for _, file, _ in jobs}
        if pictures := [file.content for file in self.files("picture")]:
            due |= {*pictures} - self._index.of(self._models.sight.key).having(pictures)
        counts, amounts = Counter[str](), Counter[str]()
        for kind, amount in map(self._kinds.__getitem__, due):
            counts[kind] += 1
            amounts[kind] += round(amount)
        announce(counts, amounts)

        report = progress.callback.get()
        for number, (how, file, cursor) in enumerate(jobs):

            def show(task: str, done: int, total: int, number: int = number) -> None:
                share = 1000 * number + 1000 * done // max(1, total)
                report(f"Indexing {number + 1:,} of {len(jobs):,}: {task}", share, 1000 * len(jobs))

            token = progress.callback.set(show)
            try:
                self._index_file(how, file, cursor)
            finally:
                progress.callback.reset(token)
        return len(due)

    def redo(self, how: str, content: bytes) -> None:
        self.store(how).forget(content)
        self._index_file(how, self.copies[content][0], 0)

    def _index_file(self, how: str, file: File, cursor: int) -> None:
        store, embedder = self.store(how), self._models.space_of(how).documents
        empty = np.empty((0, embedder.dimensions), np.float32)
        try:
            with closing(self._extract(how, file, cursor)) as parts:
                for following, places, inputs in parts:
                    vectors = embedder.rows(inputs)
                    if file.has_changed:
                        raise InputError("changed while it was read; search again")
                    if not store.add(file.content, (cursor, following), places, vectors):
                        return
                    cursor = following
        except InputError as error:
            self._skip(named(file.path, error))
        else:
            store.add(file.content, (cursor, DONE), [], empty)

    def _extract(self, how: str, file: File, cursor: int) -> Generator[Found]:
        models = self._models
        if how == "seen":
            yield from extraction.seen(file.path, cursor)
        elif how == "said":
            yield from () if cursor else extraction.said(file.path, models.ears, models.track)
        elif self._kinds[file.content][0] == "text":
            yield from extraction.in_text(file.path, cursor, models.text.fits)
        else:
            yield from extraction.on_pages(
                file.path, cursor, models.text.fits, lambda: models.reader
            )
