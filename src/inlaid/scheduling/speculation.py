"""Decides how long each sequence's draft is, from its chances and from what a row costs now."""

from collections import deque
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from statistics import median

from inlaid.drafts import Estimate, Guess, HeadGuesses

MAX_DRAFT = 15  # With the sequence's own token, 16 rows.
# The limits of `RowCost.ratio`, and its value until steps have been timed. Even at the highest, a
# sequence alone drafts what is nearly certain, so the cost is measured again.
LOWEST_RATIO, FIRST_RATIO, HIGHEST_RATIO = 0.02, 0.25, 2.0
KEPT_TIMINGS = 15
FIRST_HEAD_COST = 0.25


class RowCost:
    """A decode step takes time in proportion to `1 + ratio * rows`. The 1 is reading the weights.

    The ratio depends on the model, the processor and the length of the context. It is measured
    between neighbouring steps of different sizes, which see the same load on the machine.
    """

    def __init__(self) -> None:
        self.ratio = FIRST_RATIO
        self._ratios = deque([FIRST_RATIO] * 3, KEPT_TIMINGS)
        self._last = 0, 0.0

    def of(self, rows: int) -> float:
        return 1 + self.ratio * rows

    def observe(self, rows: int, seconds: float) -> None:
        (few, short), (many, long) = sorted([self._last, (rows, seconds)])
        self._last = rows, seconds
        if few and 2 * many >= 3 * few:
            fixed = many * short - few * long
            ratio = (long - short) / fixed if fixed > 0 else HIGHEST_RATIO
            self._ratios.append(min(max(ratio, LOWEST_RATIO), HIGHEST_RATIO))
            self.ratio = median(self._ratios)


class HeadCost(Estimate):
    """The time of one guess by a draft head, as a share of a decode step without drafts."""

    def __init__(self) -> None:
        super().__init__(FIRST_HEAD_COST)

    def depth(self, heads: Sequence[HeadGuesses], sequences: int, ratio: float) -> int:
        """How many guesses in a row raise the expected tokens for the time, in a step of so many
        `sequences`, of which these `heads` would guess."""
        self.age()
        tokens, time = float(sequences), 1 + ratio * sequences
        added = self.value * time + ratio * len(heads)
        depth, reached = 0, [1.0] * len(heads)
        for chances in zip(*(head.chances for head in heads), strict=True):
            reached = [before * own.value for before, own in zip(reached, chances, strict=True)]
            if sum(reached) * time <= added * tokens:
                break
            depth, tokens, time = depth + 1, tokens + sum(reached), time + added
        return depth


def choose_drafts(
    guesses: Sequence[Iterator[Guess]], ratio: float, most_rows: int, redone_rows: int = 0
) -> list[list[int]]:
    """A draft for each sequence of a decode step, from its `guesses`.

    Rows are added, likeliest first, for as long as they raise the step's expected tokens for its
    time. A full batch has little to gain, so it drafts only what is nearly certain. `redone_rows`
    is how many rows a rejection costs, where the layers' state cannot be cut back to any token.
    """
    drafts: list[list[int]] = [[] for _ in guesses]
    tokens = rows = float(len(guesses))
    offers: list[tuple[float, int, int, float]] = []

    def offer(index: int, reached: float) -> None:
        """`reached` is the chance that the draft so far is accepted whole."""
        if len(drafts[index]) < MAX_DRAFT and (guess := next(guesses[index], None)):
            token, chance = guess
            cost = 1 + reached * (1 - chance) * redone_rows
            heappush(offers, (-reached * chance / cost, index, token, cost))

    for index in range(len(guesses)):
        offer(index, 1.0)
    for _ in range(most_rows - len(guesses)):
        if not offers or -offers[0][0] * (1 + ratio * rows) <= ratio * tokens:
            break
        negated, index, token, cost = heappop(offers)
        drafts[index].append(token)
        reached = -negated * cost
        tokens, rows = tokens + reached, rows + cost
        offer(index, reached)
    return drafts
