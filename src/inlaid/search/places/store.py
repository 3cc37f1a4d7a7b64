"""Places in the index: their positions, their words and their vectors."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid.scripts import UNSPACED
from inlaid.search.database import Database
from inlaid.search.pruning import remove_job

DONE = -1
# FTS5 would take a whole sentence without spaces for one word, so these characters are set apart.
_APART, _GAP = re.compile(f"(?<=[{UNSPACED}])|(?=[{UNSPACED}])"), "\u200b"
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_OPEN, _CLOSE = "\x02", "\x03"


class Place(NamedTuple):
    text: str = ""
    start: float | None = None  # In seconds.
    end: float | None = None
    page: int | None = None
    line: int | None = None


class Block(NamedTuple):
    content: bytes
    first: int  # The id of its first place.
    size: int
    vectors: bytes


class PlaceStore:
    """The places of one `recipe`, which is a hash of all that they depend on besides their file."""

    def __init__(self, index: Database, recipe: bytes) -> None:
        self._index, self._recipe = index, recipe

    def cursors(self, contents: Sequence[bytes]) -> dict[bytes, int]:
        """Where to go on in each file that has been begun."""
        query = "SELECT content, cursor FROM jobs WHERE recipe = ? AND content IN"
        return dict(
            row for rows in self._index.among(query, contents, self._recipe) for row in rows
        )

    def add(
        self,
        content: bytes,
        cursors: tuple[int, int],
        places: Sequence[Place],
        vectors: NDArray[np.float32],
    ) -> bool:
        """Commits the places between two cursors. False if another process has been first."""
        index, key = self._index, (self._recipe, content)
        with index.transaction():
            index.rows(
                "INSERT OR IGNORE INTO jobs (recipe, content, cursor) VALUES (?, ?, 0)", *key
            )
            job, cursor = index.row(
                "SELECT id, cursor FROM jobs WHERE (recipe, content) = (?, ?)", *key
            )
            if cursor != cursors[0]:
                return False
            index.rows("UPDATE jobs SET cursor = ? WHERE id = ?", cursors[1], job)
            if not places:
                return True
            (first,) = index.row(
                "SELECT first + count FROM blocks ORDER BY first DESC LIMIT 1"
            ) or [1]
            block = first, len(places), job, vectors.astype("<f4").tobytes()
            index.rows("INSERT INTO blocks VALUES (?, ?, ?, ?)", *block)
            statement = (
                "INSERT INTO places (rowid, text, start, end, page, line) VALUES (?,?,?,?,?,?)"
            )
            for number, (text, *position) in enumerate(places, first):
                index.rows(statement, number, _indexed(text), *position)
        return True

    def blocks(self, contents: Sequence[bytes]) -> Iterator[Block]:
        query = (
            "SELECT content, first, count, CAST(vectors AS BLOB) FROM jobs JOIN blocks ON job = id"
            " WHERE recipe = ? AND content IN"
        )
        for rows in self._index.among(query, contents, self._recipe, step=50):
            yield from map(Block._make, rows)

    def forget(self, content: bytes) -> None:
        with self._index.transaction():
            query = "SELECT id FROM jobs WHERE (recipe, content) = (?, ?)"
            for (job,) in self._index.rows(query, self._recipe, content):
                remove_job(self._index, job)


def ids_with(index: Database, term: str) -> NDArray[np.int64]:
    """The places that hold a term, in any of its English inflections."""
    query = "SELECT group_concat(rowid) FROM places WHERE places MATCH ?"
    return np.fromstring(index.row(query, _phrase(term))[0] or "", np.int64, sep=",")


def place_of(
    index: Database, number: int, terms: Sequence[str]
) -> tuple[Place, list[range]] | None:
    """A place, and where in its text the terms stand. None if it has just been pruned."""
    rest = "start, end, page, line FROM places WHERE rowid = ?"
    marking = f"SELECT highlight(places, 0, '{_OPEN}', '{_CLOSE}'), {rest} AND places MATCH ?"
    row = terms and index.row(marking, number, " OR ".join(map(_phrase, terms)))
    if not (row := row or index.row(f"SELECT text, {rest}", number)):
        return None
    text, marks = "", []
    for count, piece in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", row[0].replace(_GAP, ""))):
        marks += [range(len(text), len(text) + len(piece))] * (count % 2)
        text += piece
    return Place(text, *row[1:]), marks


def _indexed(text: str) -> str:
    return _APART.sub(_GAP, _BLANKS.sub(" ", text).strip())


def _phrase(term: str) -> str:
    """Between quotes, nothing in a term is an operator."""
    return '"' + _indexed(term).replace('"', '""') + '"'
