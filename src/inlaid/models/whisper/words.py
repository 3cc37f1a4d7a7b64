"""Word times. The decoder reads a window's text again, and some heads of its cross-attention show
where in the sound each token lies. Dynamic time warping finds the best path through their weights.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid import scripts
from inlaid.models.whisper.segments import Phrase
from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE
from inlaid.models.whisper.vad import VoiceActivity
from inlaid.prompt import Tokenizer

Floats = NDArray[np.float32]

# A sorting network: the exchanges that leave the median of seven values in the middle.
MEDIAN_OF_7 = [
    *zip(
        (0, 0, 1, 2, 0, 3, 2, 2, 3, 4, 1, 1, 3),
        (5, 3, 6, 4, 1, 5, 6, 3, 6, 5, 4, 3, 4),
        strict=True,
    )
]
# In samples. Warping counts a pause in with a word beside it.
LONGEST_USUAL_WORD, LONG_PAUSE = 7 * SAMPLE_RATE // 10, SAMPLE_RATE


class TimedWord(NamedTuple):
    start: int  # In samples from the window's start.
    end: int
    text: str  # With any space before it.
    probability: float


def token_starts(scores: Floats, samples: int, opening: int) -> list[int]:
    """Where each token begins, and the last one ends, in samples.

    `scores` is `[tokens, heads, rows of sound]`, for `opening` tokens, the text, and the end token.
    A token's scores look at the sound of the next one.
    """
    weights = scores[..., : max(1, samples // ROW_SAMPLES)]
    weights = np.exp(weights - weights.max(2, keepdims=True))
    weights /= weights.sum(2, keepdims=True)
    weights = (weights[opening - 1 : -1] - weights.mean(0)) / (weights.std(0) + 1e-30)
    return [row * ROW_SAMPLES for row in warp(-median_filtered(weights).mean(1, np.float64))]


def median_filtered(x: Floats) -> Floats:
    """Over seven neighbours on the last axis."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(3, 3)], "reflect")
    taps = [padded[..., tap : tap + x.shape[-1]] for tap in range(7)]
    for a, b in MEDIAN_OF_7:
        taps[a], taps[b] = np.minimum(taps[a], taps[b]), np.maximum(taps[a], taps[b])
    return taps[3]


def warp(costs: NDArray[np.float64]) -> list[int]:
    """The column at which each row is entered, on the cheapest path between the corners that goes
    only right, down, or both."""
    sums = costs.cumsum(1)
    totals, entries = [], []  # To reach each cell; to enter there, less the row's costs before it.
    above = np.where(np.arange(costs.shape[1]), np.inf, 0)
    for own, running in zip(costs, sums, strict=True):
        entries.append(above - (running - own))
        totals.append(total := running + np.minimum.accumulate(entries[-1]))
        above = np.minimum(total, np.concatenate([[np.inf], total[:-1]]))
    columns, last = [], costs.shape[1] - 1
    for row in reversed(range(len(costs))):
        columns.append(last := int(entries[row][: last + 1].argmin()))
        if row and last and totals[row - 1][last - 1] <= totals[row - 1][last]:
            last -= 1
    return columns[::-1]


def words_of(
    phrases: Sequence[Phrase], starts: Sequence[int], sound: VoiceActivity, tokenizer: Tokenizer
) -> list[list[TimedWord]]:
    """The words of each phrase, from `token_starts` for all of them."""
    firsts = accumulate((len(phrase.token_ids) for phrase in phrases), initial=0)
    found = [
        list(_words(phrase, starts[first:], tokenizer))
        for phrase, first in zip(phrases, firsts, strict=False)
    ]
    lengths = [word.end - word.start for words in found for word in words if word.end > word.start]
    longest = 2 * min(LONGEST_USUAL_WORD, round(median(lengths or [0])))
    begins_sentence = True
    for words in found:
        for index, word in enumerate(words):
            start, end = sound.without_pauses(word.start, word.end, LONG_PAUSE)
            start = max(start, end - longest) if begins_sentence else start
            words[index] = word._replace(start=start, end=end)
            begins_sentence = scripts.ends_sentence(word.text)
    return found


def _words(phrase: Phrase, starts: Sequence[int], tokenizer: Tokenizer) -> Iterator[TimedWord]:
    """Punctuation goes with a word, but its time does not."""
    words: list[list[tuple[str, range]]] = []
    for text, tokens in _pieces(phrase, tokenizer):
        if not words or scripts.is_word_break("".join(own for own, _ in words[-1]), text):
            words.append([])
        words[-1].append((text, tokens))
    chances = np.exp(phrase.logprobs or [phrase.logprob] * len(phrase.token_ids))
    for pieces in words:
        said = [tokens for text, tokens in pieces if any(map(str.isalnum, text))]
        tokens = range((said or [pieces[0][1]])[0].start, (said or [pieces[-1][1]])[-1].stop)
        if (text := "".join(own for own, _ in pieces)).strip():
            yield TimedWord(starts[tokens.start], starts[tokens.stop], text, fmean(chances[tokens]))


def _pieces(phrase: Phrase, tokenizer: Tokenizer) -> Iterator[tuple[str, range]]:
    """The shortest runs of tokens that are whole characters."""
    cuts, count = [(0, 0)], len(phrase.token_ids)
    for end in range(1, count):
        first, at = cuts[-1]
        if phrase.text.startswith(text := tokenizer.decode(phrase.token_ids[first:end]), at):
            cuts.append((end, at + len(text)))
    for (first, at), (end, until) in pairwise([*cuts, (count, len(phrase.text))] if count else []):
        yield phrase.text[at:until], range(first, end)
