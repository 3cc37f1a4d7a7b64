"""Cuts timed words into cues and lines. Of all cuts within the limits, the best is taken."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from inlaid import scripts
from inlaid.errors import InputError

# Times are in milliseconds, except in `Cue` and `Limits`.
SILENCE = 1500  # No cue is shown through a pause this long.
LEAST_SHOWN, MOST_LINGERING = 833, 1000  # A cue's least time, and the most after its last word.
PER_COLUMN = 59  # The time to read a character, at 17 a second.
LEAST_STEP = 10  # Between the starts of two words, so that any cue lasts a while.
# A cue costs 1. These are added for where it ends, for each sentence that ends inside it, and for
# having less time than `LEAST_SHOWN`.
IN_PHRASE, AFTER_CLAUSE, SENTENCE_INSIDE, TOO_BRIEF = 3.0, 0.6, 0.7, 1.5
CLEAR_PAUSE = 500  # A cut here is as good as one after a clause.


class Cue(NamedTuple):
    start: float  # In seconds.
    end: float
    text: str


@dataclass(frozen=True)
class Limits:
    line_width: int = 42
    max_lines: int = 2
    max_seconds: float = 7.0

    def __post_init__(self) -> None:
        bounds = {"line_width": (2, 500), "max_lines": (1, 5), "max_seconds": (0.1, 60)}
        for name, (least, most) in bounds.items():
            value = getattr(self, name)
            if not isinstance(value, type(least) | int) or not least <= value <= most:
                raise InputError(f"{name} must be from {least} to {most}, not {value!r:.40}")


class _Word(NamedTuple):
    start: int
    end: int
    text: str
    space: str  # What joins it to the word before.


def cut_into_cues(spoken: Iterable[Cue], limits: Limits, duration: float = math.inf) -> list[Cue]:
    """`spoken` holds words or phrases, whose texts join as they are. Within a phrase, times are
    spread evenly. A cue stays until it can have been read, if there is room."""
    longest = round(1000 * limits.max_seconds)
    words = list(_words(spoken, limits.line_width, longest))
    breaks = [0, *map(_break_cost, words, words[1:]), 0]  # Before each word, and at the end.

    def cues_from(first: int) -> Iterator[float]:
        lines, width, inside = 0, limits.line_width, 0.0
        for last in range(first, len(words)):
            word, own = words[last], scripts.columns(words[last].text)
            if (width := width + len(word.space) + own) > limits.line_width:
                lines, width = lines + 1, own
            length = word.end - words[first].start
            is_apart = last > first and word.start - words[last - 1].end >= SILENCE
            if lines > limits.max_lines or length > longest or is_apart:
                return
            following = words[last + 1].start if last + 1 < len(words) else math.inf
            is_brief = following - words[first].start < LEAST_SHOWN
            # Of two equal cuts, the one into even parts wins.
            unevenness = (length / longest) ** 2 / 4
            yield 1 + inside + breaks[last + 1] + TOO_BRIEF * is_brief + unevenness
            inside += SENTENCE_INSIDE * (breaks[last + 1] == 0)

    cues = []
    for first, end in pairwise(_cheapest_cuts(len(words), cues_from)):
        text = _in_lines(words[first:end], breaks[first : end + 1], limits.line_width)
        start, last = words[first].start, words[end - 1].end
        read_by = start + max(LEAST_SHOWN, PER_COLUMN * scripts.columns(text))
        following = words[end].start if end < len(words) else max(last, 1000 * duration)
        until = min(max(last, read_by), last + MOST_LINGERING, start + longest, following)
        cues.append(Cue(start / 1000, until / 1000, text))
    return cues


def _cheapest_cuts(count: int, costs_from: Callable[[int], Iterable[float]]) -> list[int]:
    """Cuts `count` items into runs. `costs_from` gives the cost of each run that may begin at an
    item, the shortest first."""
    best = [(0.0, 0)] + [(math.inf, 0)] * count
    for first in range(count):
        for end, cost in enumerate(costs_from(first), first + 1):
            best[end] = min(best[end], (best[first][0] + cost, first))
    cuts = [count]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][1])
    return cuts[::-1]


def _break_cost(before: _Word, after: _Word) -> float:
    if scripts.ends_sentence(before.text):
        return 0
    paused = min(1, (after.start - before.end) / CLEAR_PAUSE)
    if scripts.ends_clause(before.text):
        return AFTER_CLAUSE * (1 - paused / 2)
    if after.space and scripts.is_unspaced(before.text, after.text):  # There it marks a clause.
        return AFTER_CLAUSE
    # A short word is mostly an article or a preposition, which belongs to what follows.
    dangles = len(before.text) <= 3 and bool(after.space)
    return AFTER_CLAUSE + (IN_PHRASE + dangles - AFTER_CLAUSE) * (1 - paused)


def _in_lines(words: Sequence[_Word], breaks: Sequence[float], width: int) -> str:
    """As few lines as will do, of even length, and broken at punctuation where that is near."""
    edges = [0, *accumulate(len(word.space) + scripts.columns(word.text) for word in words)]

    def lines_from(first: int) -> Iterator[float]:
        for end in range(first + 1, len(words) + 1):
            if (length := edges[end] - edges[first] - len(words[first].space)) > width:
                return
            yield 1000 + breaks[end] + 12 * (length / width) ** 2

    lines = (words[a:b] for a, b in pairwise(_cheapest_cuts(len(words), lines_from)))
    return "\n".join("".join(word.space + word.text for word in line).lstrip() for line in lines)


def _words(spoken: Iterable[Cue], width: int, longest: int) -> Iterator[_Word]:
    """Yield words that each fit in a line and in a cue, and that never overlap in time."""
    free = 0
    for start, end, text in spoken:
        pieces = list(_split(text.replace("\0", " "), width))
        edges = [0, *accumulate(scripts.columns(piece) for _, piece in pieces)]
        times = [round(1000 * (start + (end - start) * e / max(1, edges[-1]))) for e in edges]
        for (space, piece), (begins, ends) in zip(pieces, pairwise(times), strict=True):
            begins = max(begins, free)
            free = min(max(ends, begins + LEAST_STEP), begins + longest)
            yield _Word(begins, free, piece, space)


def _split(text: str, width: int) -> Iterator[tuple[str, str]]:
    """Each word, after the space before it. One that is wider than a line is cut."""
    for number, run in enumerate(text.split()):
        space, word = " " * bool(number or text[0].isspace()), ""
        for character in run:
            if scripts.is_word_break(word, character) or scripts.columns(word + character) > width:
                yield space, word
                space, word = "", ""
            word += character
        yield space, word
