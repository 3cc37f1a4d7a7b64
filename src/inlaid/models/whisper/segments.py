"""Splits a pass's tokens into timed phrases, and finds and removes repetition loops."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from inlaid.models.whisper.decoding import DecodingPass
from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE
from inlaid.prompt import Tokenizer
from inlaid.results import compression_ratio

# Whisper's authors take text that compresses better than this for a loop. People do repeat
# themselves, so we also ask that it come faster than they speak, or as equal segments in a row.
LOOP_RATIO, LOOP_TOKENS_PER_SECOND, LOOP_SEGMENTS = 2.4, 6, 4
REPEATS = re.compile(r"(.{1,100}?)\1{3,}", re.DOTALL)


class Phrase(NamedTuple):
    start: int  # In samples from the window's start.
    end: int | None  # None if the window ended first.
    token_ids: list[int]
    text: str
    logprob: float  # The mean over the tokens of its text.
    logprobs: Sequence[float] = ()  # Of each token, unless the text was changed.


def phrases_of(decoded: DecodingPass, first_time: int, tokenizer: Tokenizer) -> Iterator[Phrase]:
    tokens = decoded.tokens
    stamps = [index for index, token in enumerate(tokens) if token >= first_time]
    for opening, closing in zip(stamps[::2], [*stamps[1::2], None], strict=False):
        said = list(tokens[opening + 1 : closing])
        end = None if closing is None else (tokens[closing] - first_time) * ROW_SAMPLES
        start = (tokens[opening] - first_time) * ROW_SAMPLES
        logprobs = decoded.logprobs[opening + 1 :][: len(said)]
        mean = sum(logprobs) / max(1, len(said))
        yield Phrase(start, end, said, tokenizer.decode(said), mean, logprobs)


def loops(phrases: Sequence[Phrase], length: int) -> bool:
    runs = (len(list(run)) for _, run in groupby(phrase.text for phrase in phrases))
    return max(runs, default=0) >= LOOP_SEGMENTS or any(
        compression_ratio(text) > LOOP_RATIO
        and len(token_ids) * SAMPLE_RATE > LOOP_TOKENS_PER_SECOND * ((end or length) - start)
        for start, end, token_ids, text, *_ in phrases
    )


def without_repeats(phrases: Sequence[Phrase], tokenizer: Tokenizer) -> list[Phrase]:
    kept = []
    for _, (first, *others) in groupby(phrases, key=lambda phrase: phrase.text):
        text, end = REPEATS.sub(r"\1", first.text), (others or [first])[-1].end
        token_ids = first.token_ids if text == first.text else tokenizer.encode(text)
        kept.append(Phrase(first.start, end, token_ids, text, first.logprob))
    return kept
