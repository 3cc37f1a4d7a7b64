"""Cuts English and Chinese text into pieces that the talker can say in one go."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate

from inlaid.errors import InputError

# Lengths are in Latin letters. A Chinese character or a digit takes about as long to say as three.
SHORTEST, LONGEST, SYLLABLE = 36, 150, 3
LOOKAHEAD = 2

CLOSERS = r"""["'\u2019\u201d\u00bb)\]\uff09\u300b\u300d\u300f\u3011]{0,4}"""
TITLES = ["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Fig", "vs", r"e\.g", r"i\.e", "[A-Z]"]
FULL_STOP = r"\." + "".join(rf"(?<!\b{title}\.)" for title in TITLES)
PARAGRAPH_END = re.compile(r"\n\s*\n|\u2029")
SENTENCE_END = re.compile(
    rf"[\u3002\uff01\uff1f]+{CLOSERS}"
    rf"|(?:[!?\u2026]|{FULL_STOP}){CLOSERS}(?= [^a-z]|[\u3400-\u9fff])"
)
CLAUSE_END = re.compile(
    rf"[\uff0c\uff1b\uff1a\u3001\u2014]+{CLOSERS}|[,;:]{CLOSERS}(?= |[\u3400-\u9fff])"
)
WORD_END = re.compile(r"(?= )|(?<=[\u3400-\u9fff])(?=\w)")


def split_sentences(text: str, fits: Callable[[str], bool] = lambda _: True) -> Iterator[str]:
    """Pieces in order, each of which `fits`: sentences, with short ones joined and long ones cut.

    White space is made single spaces. A piece with no letter or digit to say is left out.
    """
    for paragraph in PARAGRAPH_END.split(text):
        line, start = " ".join(paragraph.split()), 0
        while start < len(line):
            window = line[start : start + LONGEST + LOOKAHEAD]
            lengths = list(accumulate(map(_length, window)))
            least = bisect_right(lengths, SHORTEST - 1) + 1
            end = _cut(window, least, bisect_right(lengths, LONGEST))
            while not fits(piece := window[:end].strip()):
                if end == 1:
                    raise InputError(f"this voice has no room for {piece!r}; use a longer voice")
                end = _cut(window, least, end * 3 // 4)
            if any(map(str.isalnum, piece)):
                yield piece
            start += end + window.startswith(" ", end)


def _length(character: str) -> int:
    wide = unicodedata.east_asian_width(character) in "WF"
    return SYLLABLE if wide or character.isdigit() else 1


def _cut(window: str, least: int, most: int) -> int:
    """Where to cut: the first sentence end past `least` characters, or the best pause by `most`."""

    def ends(pause: re.Pattern[str]) -> list[int]:
        return [found.end() for found in pause.finditer(window) if 0 < found.end() <= most]

    sentences = ends(SENTENCE_END)
    if long_enough := [end for end in sentences if end >= least]:
        return long_enough[0]
    if len(window) <= most:
        return len(window)
    clauses = [end for end in ends(CLAUSE_END) if end >= min(least, most // 2)]
    return (clauses or sentences or ends(WORD_END) or [most])[-1]
