"""Drafts: guesses at an answer's next tokens, which the model checks in one step.

A draft never changes an answer. Each position is sampled as it would have been without one, and the
rest of the draft stands only while the samples match it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Protocol

# A token, and the chance that it is right if the guesses before it are.
Guess = tuple[int, float]


class DraftSource(Protocol):
    """Guesses how one answer goes on. It holds nothing of any other request."""

    def follow(self, token: int) -> None:
        """Takes the answer's next token, whether or not it was drafted."""

    def guesses(self) -> Iterator[Guess]:
        """The tokens that it expects next. Only those that are worth a row are asked for."""


class Drafter:
    """The sources of one answer, and the count of what came of them."""

    def __init__(self, sources: Sequence[DraftSource], max_tokens: int) -> None:
        self._sources = sources
        self._room = max_tokens - 1  # The last token needs no row of its own.
        self.drafted = self.accepted = 0

    def follow(self, token: int) -> None:
        self._room -= 1
        for source in self._sources:
            source.follow(token)

    def guesses(self) -> Iterator[Guess]:
        """Those of the source that is surest of the next token."""
        best: Iterator[Guess] = iter(())
        highest = 0.0
        for source in self._sources:
            guesses = source.guesses()
            if (first := next(guesses, None)) and first[1] > highest:
                best, highest = chain([first], guesses), first[1]
        return islice(best, max(self._room, 0))
