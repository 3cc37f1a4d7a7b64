"""Cuts a text into passages: its paragraphs, each with any heading, and halved where too long."""

import re
from collections.abc import Callable, Iterator

# In characters. What is short, as a heading is, joins what follows. In a longer passage, the
# meaning of one sentence would drown.
SHORT, LONG = 80, 320
# From the best place for a cut to the worst.
_BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n(?=\s*(?:[-*#|]|\d+\.))|[.!?]\s+|[\u3002\uff01\uff1f]", r"\n", r"\s+")
]


def passages(text: str, fits: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    """The line, from 1, and the text of each passage. `fits` says if a model can take one whole."""
    line, counted = 1, 0
    for paragraph in _paragraphs(text):
        for start, end in _halves(text, *paragraph, fits):
            if any(map(str.isalnum, own := text[start:end].strip())):
                start = text.index(own[0], start)
                line, counted = line + text.count("\n", counted, start), start
                yield line, own


def _paragraphs(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    for gap in re.finditer(r"\n\s*\n|\n(?=#+ )", text):
        own = text[start : gap.start()].strip()
        if len(own) >= SHORT or own.endswith((".", "!", "?", "\u3002")):
            yield start, gap.start()
            start = gap.end()
        elif not own:
            start = gap.end()
    yield start, len(text)


def _halves(
    text: str, start: int, end: int, fits: Callable[[str], bool]
) -> Iterator[tuple[int, int]]:
    if end - start < 4 or (end - start <= LONG and fits(text[start:end])):
        yield start, end
        return
    middle, reach = (start + end) // 2, min(LONG, (end - start) // 4)
    cuts = (
        [m.end() for m in own.finditer(text, middle - reach, middle + reach)] for own in _BREAKS
    )
    cut = min(next(filter(None, cuts), [middle]), key=lambda at: abs(at - middle))
    yield from _halves(text, start, cut, fits)
    yield from _halves(text, cut, end, fits)
