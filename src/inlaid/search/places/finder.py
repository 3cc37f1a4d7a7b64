"""Brings the index up to date with a folder's files, and ranks their places."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid import notices, progress
from inlaid.errors import InputError
from inlaid.media import Media
from inlaid.prompt import Part
from inlaid.search.files import Skip, named
from inlaid.search.places import extraction, fusion
from inlaid.search.places.extraction import Found
from inlaid.search.places.models import Models, Space
from inlaid.search.places.store import DONE, Place, PlaceStore, ids_with, place_of
from inlaid.search.ranking import File, Floats, are_unit, cosines, identify, products
from inlaid.search.store import VectorStore

# How places are found in each kind of file.
KINDS = {
    "seen": ("video", "silent video"),
    "said": ("video", "sound"),
    "written": ("document", "text"),
}
SAME_MOMENT = 10  # In seconds. Of two places in a file that are nearer, only the better is shown.
WHOLE_FILE = 0  # In place of a place's id.


class Match(NamedTuple):
    score: float
    path: str
    how: str  # A key of `KINDS`.
    place: Place
    marks: list[range]  # Where the query's words stand in the place's text.


class _Scored(NamedTuple):
    """Places of one way of finding them, as columns."""

    how: str
    contents: list[bytes]
    ids: NDArray[np.int64]
    cosines: Floats  # [places, queries]


@dataclass
class Finder:
    index: VectorStore
    models: Models
    open_picture: Callable[[str], Media]
    skip: Skip
    announce: Callable[[Counter[str], Counter[str]], None]  # By kind, the files and amounts to do.
    indexed: int = 0  # Files that were worked on.
    searched: int = 0  # Places.

    def find(self, query: Part, paths: Sequence[str]) -> Iterator[Match]:
        """The best first. A query that is not text is compared only with what is seen."""
        self._survey(paths)
        ways = [how for how in KINDS if self._files(*KINDS[how])]
        ways = ways if isinstance(query, str) else [how for how in ways if how == "seen"]
        self._update(ways)
        seen = self._seen(query) if self._files("picture", *KINDS["seen"]) else []
        worded = [self._scored(how, query) for how in ways if how != "seen"]
        terms = fusion.terms_of(query) if isinstance(query, str) else []

        parts: list[NDArray[np.floating]] = [np.empty(0)]
        if seen:
            values = np.concatenate([own.cosines for own in seen])
            is_text = isinstance(query, str)
            parts.append(fusion.scores(fusion.deviations(values)) if is_text else values[:, 0])
        if worded:
            ids = np.concatenate([own.ids for own in worded])
            holders = {term: np.isin(ids, ids_with(self.index, term)) for term in terms}
            exact = fusion.ALL_WORDS * fusion.shares_of_words(holders.values(), len(ids))
            # Words such as "the" are not worth marking.
            terms = [t for t in terms if holders[t].sum() <= max(20, len(ids) // 5)] or terms
            meaning = fusion.deviations(np.concatenate([own.cosines for own in worded]))
            parts.append(fusion.scores(meaning + exact))
        self.searched = len(scores := np.concatenate(parts))
        return self._matches(scores, seen + worded, terms)

    def _survey(self, paths: Sequence[str]) -> None:
        fresh: dict[str, tuple[str, float]] = {}

        def check(path: str) -> None:
            fresh[path] = extraction.kind_of(path)

        self._copies: defaultdict[bytes, list[File]] = defaultdict(list)
        for file in identify(paths, self.index, check, self.skip):
            self._copies[file.content].append(file)
        found = self.index.among("SELECT * FROM kinds WHERE content IN", list(self._copies))
        self._kinds = {content: (kind, amount) for rows in found for content, kind, amount in rows}
        for content, (file, *_) in self._copies.items():
            if content not in self._kinds:
                try:
                    self._kinds[content] = own = fresh.get(file.path) or extraction.kind_of(
                        file.path
                    )
                except InputError as error:
                    self.skip(error)
                    continue
                self.index.rows("INSERT OR REPLACE INTO kinds VALUES (?, ?, ?)", content, *own)
        self._by_kind: defaultdict[str, list[File]] = defaultdict(list)
        for content, (file, *_) in self._copies.items():
            self._by_kind[self._kinds.get(content, ("",))[0]].append(file)

    def _files(self, *kinds: str) -> list[File]:
        """One of each content."""
        return [file for kind in kinds for file in self._by_kind[kind]]

    def _space(self, how: str) -> Space:
        return self.models.sight if how == "seen" else self.models.text

    def _store(self, how: str) -> PlaceStore:
        recipe = how, self._space(how).key, self.models.source_of(how)
        return PlaceStore(self.index, hashlib.sha256(repr(recipe).encode()).digest())

    def _update(self, ways: list[str]) -> None:
        jobs = []
        for how in reversed(ways):  # The quickest first.
            files = self._files(*KINDS[how])
            cursors = self._store(how).cursors([file.content for file in files])
            jobs += [(how, file, cursors.get(file.content, 0)) for file in files]
        jobs = [job for job in jobs if job[2] != DONE]
        due = {file.content for _, file, _ in jobs}
        if pictures := [file.content for file in self._files("picture")]:
            due |= {*pictures} - self.index.of(self.models.sight.key).having(pictures)
        counts, amounts = Counter[str](), Counter[str]()
        for kind, amount in map(self._kinds.__getitem__, due):
            counts[kind] += 1
            amounts[kind] += round(amount)
        self.announce(counts, amounts)
        self.indexed = len(due)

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

    def _index_file(self, how: str, file: File, cursor: int) -> None:
        store, embedder = self._store(how), self._space(how).documents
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
            self.skip(named(file.path, error))
        else:
            store.add(file.content, (cursor, DONE), [], empty)

    def _extract(self, how: str, file: File, cursor: int) -> Generator[Found]:
        models = self.models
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

    def _seen(self, query: Part) -> list[_Scored]:
        sight = self.models.sight
        try:
            queries, store = sight.queries(query, self.index), self.index.of(sight.key)
        except InputError as error:  # Such models take only a short text.
            if not isinstance(query, str):
                raise
            notices.warn(f"pictures and what is seen in videos are left out ({error})")
            return []
        given = self._files("picture"), self.open_picture, sight.documents, store, self.skip
        files, values, _ = cosines(queries, *given)
        contents, ids = [file.content for file in files], np.full(len(files), WHOLE_FILE)
        return [_Scored("seen", contents, ids, values), self._scored("seen", query)]

    def _scored(self, how: str, query: Part, mends: bool = True) -> _Scored:
        store, queries = self._store(how), self._space(how).queries(query, self.index)
        contents: list[bytes] = []
        ids, values, damaged = [np.empty(0, np.int64)], [queries[:0] @ queries.T], set()
        for block in store.blocks([file.content for file in self._files(*KINDS[how])]):
            is_whole = len(block.vectors) == 4 * block.size * queries.shape[1]
            vectors = (
                np.frombuffer(block.vectors, "<f4").reshape(block.size, -1) if is_whole else None
            )
            if vectors is None or not are_unit(vectors).all():
                damaged.add(block.content)
                continue
            contents += [block.content] * block.size
            ids.append(np.arange(block.first, block.first + block.size))
            values.append(products(vectors, queries))
        if not (damaged and mends):
            return _Scored(how, contents, np.concatenate(ids), np.concatenate(values))
        for file in (self._copies[content][0] for content in damaged):
            notices.warn(
                f"{self.index.location}: holds damaged vectors for {file.path}; indexing again"
            )
            store.forget(file.content)
            self._index_file(how, file, 0)
        return self._scored(how, query, mends=False)

    def _matches(
        self, scores: NDArray[np.floating], scored: list[_Scored], terms: list[str]
    ) -> Iterator[Match]:
        starts = np.cumsum([0, *(len(own.ids) for own in scored)])
        shown: set[tuple[object, ...]] = set()
        for index in (-scores).argsort(kind="stable"):
            part = int(starts.searchsorted(index, "right")) - 1
            own, row = scored[part], index - starts[part]
            content, number = own.contents[row], int(own.ids[row])
            found = (Place(), []) if number == WHOLE_FILE else place_of(self.index, number, terms)
            if not found:
                continue
            place, marks = found
            second = None if place.start is None else round(place.start)
            if (content, own.how, place.page, place.line, second) in shown:
                continue
            near = (
                [None] if second is None else range(second - SAME_MOMENT + 1, second + SAME_MOMENT)
            )
            shown.update((content, own.how, place.page, place.line, other) for other in near)
            for file in self._copies[content]:
                yield Match(float(scores[index]), file.path, own.how, place, marks)
