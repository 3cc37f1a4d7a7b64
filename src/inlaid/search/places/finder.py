"""Ranks the places in a folder's files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid import notices
from inlaid.errors import InputError
from inlaid.media import Media
from inlaid.prompt import Part
from inlaid.search.files import Skip
from inlaid.search.places import fusion
from inlaid.search.places.indexing import KINDS, Announce, Indexer
from inlaid.search.places.models import Models
from inlaid.search.places.store import Place, ids_with, place_of
from inlaid.search.ranking import Floats, are_unit, cosines, products
from inlaid.search.store import VectorStore

SAME_MOMENT = 10  # In seconds. Of two places in a file that are nearer, only the better is shown.
WHOLE_FILE = 0  # The id of a picture's one place, which has no row in the index.


class Match(NamedTuple):
    score: float
    path: str
    how: str  # A key of `KINDS`.
    place: Place
    marks: list[range]  # Where the query's words stand in the place's text.


class _Scored(NamedTuple):
    """The places that were found in one way (seen, said or written), as columns."""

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
    announce: Announce
    indexed: int = 0  # Files that were worked on.
    searched: int = 0  # Places.

    def find(self, query: Part, paths: Sequence[str]) -> Iterator[Match]:
        """Index the files, and yield their places, the best first. A query that is not text is
        compared only with what is seen."""
        self._indexer = Indexer(paths, self.index, self.models, self.skip)
        ways = [how for how in KINDS if self._indexer.files(*KINDS[how])]
        ways = ways if isinstance(query, str) else [how for how in ways if how == "seen"]
        self.indexed = self._indexer.update(ways, self.announce)
        seen = self._seen(query) if self._indexer.files("picture", *KINDS["seen"]) else []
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

    def _seen(self, query: Part) -> list[_Scored]:
        sight = self.models.sight
        try:
            queries, store = sight.queries(query, self.index), self.index.of(sight.key)
        except InputError as error:  # Such models take only a short text.
            if not isinstance(query, str):
                raise
            notices.warn(f"pictures and what is seen in videos are left out ({error})")
            return []
        given = self._indexer.files("picture"), self.open_picture, sight.documents, store, self.skip
        files, values, _ = cosines(queries, *given)
        contents, ids = [file.content for file in files], np.full(len(files), WHOLE_FILE)
        return [_Scored("seen", contents, ids, values), self._scored("seen", query)]

    def _scored(self, how: str, query: Part, mends: bool = True) -> _Scored:
        """Score the stored places. With `mends`, files with damaged vectors are indexed again."""
        store = self._indexer.store(how)
        queries = self.models.space_of(how).queries(query, self.index)
        contents: list[bytes] = []
        ids, values, damaged = [np.empty(0, np.int64)], [queries[:0] @ queries.T], set()
        for block in store.blocks([file.content for file in self._indexer.files(*KINDS[how])]):
            shape = block.size, queries.shape[1]
            data = (
                block.vectors if len(block.vectors) == 4 * prod(shape) else bytes(4 * prod(shape))
            )
            if not are_unit(vectors := np.frombuffer(data, "<f4").reshape(shape)).all():
                damaged.add(block.content)
                continue
            contents += [block.content] * block.size
            ids.append(np.arange(block.first, block.first + block.size))
            values.append(products(vectors, queries))
        if not (damaged and mends):
            return _Scored(how, contents, np.concatenate(ids), np.concatenate(values))
        for file in (self._indexer.copies[content][0] for content in damaged):
            notices.warn(
                f"{self.index.location}: holds damaged vectors for {file.path}; indexing again"
            )
            self._indexer.redo(how, file.content)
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
            for file in self._indexer.copies[content]:
                yield Match(float(scores[index]), file.path, own.how, place, marks)
