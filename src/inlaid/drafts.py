"""Drafts: guesses at an answer's next tokens, which the model checks in one step.

A draft never changes an answer. Each position is sampled as it would have been without one, and the
rest of the draft stands only while the samples match it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Protocol

# A token, and the chance that it is right if the guesses before it are.
Guess = tuple[int, float]

# For each guess in a row from a draft head, its chance until the answer shows more.
HEAD_PRIORS = (0.75, 0.65, 0.55)
LEARNING_RATE = 0.1
FORGETTING_RATE = 0.004


class Estimate:
    """A running mean that drifts back to its prior, so that what was given up is tried again."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior

    def observe(self, value: float) -> None:
        self.value += LEARNING_RATE * (value - self.value)

    def age(self) -> None:
        self.value += FORGETTING_RATE * (self._prior - self.value)


class DraftSource(Protocol):
    """Guesses how one answer goes on. It holds nothing of any other request."""

    def follow(self, token: int) -> None:
        """Takes the answer's next token, whether or not it was drafted."""

    def guesses(self) -> Iterator[Guess]:
        """The tokens that it expects next. Only those that are worth a row are asked for."""


class HeadGuesses:
    """What the model's draft head expects, if it has one and the engine has run it."""

    def __init__(self) -> None:
        self.chances = [Estimate(prior) for prior in HEAD_PRIORS]
        self._open: list[tuple[int, Estimate]] = []

    def offer(self, tokens: Sequence[int]) -> None:
        self._open = list(zip(tokens, self.chances, strict=False))

    def follow(self, token: int) -> None:
        for chance in self.chances:
            chance.age()
        if self._open:
            guess, chance = self._open[0]
            chance.observe(guess == token)
            self._open = self._open[1:] if guess == token else []

    def guesses(self) -> Iterator[Guess]:
        return ((token, chance.value) for token, chance in self._open)


class Drafter:
    """The sources of one answer, and the count of what came of them."""

    def __init__(self, sources: Sequence[DraftSource], max_tokens: int) -> None:
        self.head = HeadGuesses()
        self._sources = [*sources, self.head]
        self._room = max_tokens - 1  # The last token needs no row of its own.
        self.drafted = self.accepted = 0

    @property
    def wants_head(self) -> bool:
        """Whether a guess of the draft head would be surer than any that is at hand."""
        _, best = next(self.guesses(), (None, 0.0))
        return self._room > 0 and best <= self.head.chances[0].value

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
