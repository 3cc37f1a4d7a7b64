"""Makes one score of different models' cosines, and of exact words.

Each model has its own range of cosines. So a place is also compared with some unrelated queries,
and counts by how many of their standard deviations the real query fits it better.
"""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from inlaid.scripts import UNSPACED

UNRELATED = (
    "a wooden ladder against a wall",
    "how long does the train take",
    "two swans on a lake",
    "the history of the printing press",
    "a bowl of noodles",
    "when is the library open",
    "snow on a mountain road",
    "rules of chess",
    "a woman playing the cello",
    "why the engine would not start",
    "shoes in a shop window",
    "symptoms of hay fever",
    "a crowded football stadium",
    "who signed the treaty",
    "an empty corridor at night",
    "tips for growing tomatoes",
    "a diagram of a pump",
    "the price of copper",
    "children flying a kite",
    "what the judge decided",
    "coral and small fish",
    "installing a printer driver",
    "a potter at the wheel",
    "a poem about autumn",
)
ALL_WORDS = 6  # The deviations that a place gains by holding every word of the query.
EVEN, SLOPE = 4, 0.5  # A score is a logistic curve of the deviations, which is 0.5 at `EVEN`.
MAX_TERMS = 32


def deviations(cosines: NDArray[np.float32]) -> NDArray[np.float32]:
    """By how many standard deviations the query fits each place better than unrelated ones do.
    `cosines` is `[places, 1 + len(UNRELATED)]`, with the query's in the first column."""
    if not len(cosines):
        return cosines[:, 0]
    spread = np.sqrt(cosines[:, 1:].var(1).mean())
    return (cosines[:, 0] - cosines[:, 1:].mean(1)) / max(spread, 1e-6)


def terms_of(query: str) -> list[str]:
    """The query's words. In a script without spaces, each two neighbouring characters are one."""
    terms = []
    for run in re.findall(f"[{UNSPACED}]+|[^\\s{UNSPACED}]+", query.lower()):
        is_unspaced = re.match(f"[{UNSPACED}]", run)
        terms += [run[i : i + 2] for i in range(max(1, len(run) - 1))] if is_unspaced else [run]
    return [term for term in dict.fromkeys(terms) if any(map(str.isalnum, term))][:MAX_TERMS]


def shares_of_words(holders: Iterable[NDArray[np.bool_]], places: int) -> NDArray[np.float64]:
    """How much of the query each place holds, from 0 to 1. `holders` says which hold each term.
    As in BM25, a term weighs by its rarity."""
    held, total = np.zeros(places), 0.0
    for holds in holders:
        rarity = np.log((places + 1) / (holds.sum() + 0.5))
        held += rarity * holds
        total += rarity
    return held / (total or 1)


def scores(evidence: NDArray[np.floating]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, SLOPE * (EVEN - evidence.astype(np.float64))))
