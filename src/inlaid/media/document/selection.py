"""Reads a choice of pages, such as `1-3,7`."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from inlaid.media.errors import input_error

# The first and the last page of each range, from 1. A last page of None is the document's.
Ranges = list[tuple[int, int | None]]

_RANGE = re.compile(r"\s*(\d{1,18})\s*(?:([-\u2013])\s*(\d{1,18})?\s*)?")


def read_ranges(pages: Any) -> Ranges:
    """Raises `ValueError` unless `pages` is None, text, a number or several numbers."""
    if pages is None:
        return [(1, None)]
    if isinstance(pages, str):
        ranges = [read_range(text) for text in pages.split(",")]
    elif isinstance(pages, range) and pages and pages.step == 1:
        ranges = [(pages[0], pages[-1])]
    else:
        numbers = list(pages) if isinstance(pages, Iterable) else [pages]
        if not all(isinstance(n, Integral) and not isinstance(n, bool) for n in numbers):
            raise ValueError
        ranges = [(int(number), int(number)) for number in numbers]
    if not ranges or not all(1 <= a <= (a if b is None else b) for a, b in ranges):
        raise ValueError
    return ranges


def read_range(text: str) -> tuple[int, int | None]:
    """The ends of `7`, `1-3` or `5-`. Raises `ValueError` for anything else."""
    if not (match := _RANGE.fullmatch(text)):
        raise ValueError
    first, dash, last = match.groups()
    return int(first), int(last) if last else None if dash else int(first)


def chosen(name: str, ranges: Ranges, count: int) -> list[int]:
    """The numbers of the pages, each once and in the document's order."""
    numbers: list[int] = []
    for first, last in sorted((first, last or max(first, count)) for first, last in ranges):
        if last > count:
            cause = f"has {count:,} page{'s' * (count > 1)}, and no page {last:,}"
            raise input_error(name, cause, "choose among those")
        numbers += range(max(first, numbers[-1] + 1) if numbers else first, last + 1)
    return numbers
