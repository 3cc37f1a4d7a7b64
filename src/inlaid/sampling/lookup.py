"""Drafts from a text that the answer may repeat: a prediction, the prompt, or the answer itself."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import cycle

from inlaid.drafts import LEARNING_RATE, Guess

GAP = -1  # Stands in a text for what no answer can hold, such as a picture.

# A match is how many of the answer's last tokens stand before a place in the text. Matches of equal
# bit length are one class. These are the classes' chances of going on, until the answer shows more.
PRIORS = (0.3, 0.4, 0.3, 0.6, 0.8, 0.9, 0.97)
LONGEST_MATCH = 2 ** (len(PRIORS) - 2)
# After a miss, the place is looked for among this many on either side of where it was lost. So a
# token takes bounded time, however long and repetitive the text.
CANDIDATES = 8
# A miss after a match this long is taken for an edit: the text goes on within `NEARBY` tokens.
FOLLOWED = 6
NEARBY = 8


class IndexedText:
    """Tokens, and for each pair of neighbours the places that follow it, in order."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens = tokens = list(tokens)
        self.places: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for place in range(2, len(tokens)):
            self.places[tokens[place - 2], tokens[place - 1]].append(place)

    def append(self, token: int) -> None:
        tokens = self.tokens
        if len(tokens) >= 2:
            self.places[tokens[-2], tokens[-1]].append(len(tokens))
        tokens.append(token)


class Lookup:
    """Keeps the answer's place in a text, and guesses that the answer goes on as the text does.

    It learns from every token whether its guess would have been right, drafted or not. So a text
    that misleads soon costs no rows, and one that becomes useful is noticed.
    """

    def __init__(self, text: IndexedText) -> None:
        self._text = text
        self._answer: list[int] = []
        self._chances = list(PRIORS)
        self._place: int | None = None  # Of the token that is expected next.
        self._match = 0
        self._left_at = len(text.tokens)  # Where the last long match ended.
        self._since_left = NEARBY

    def follow(self, token: int) -> None:
        self._answer.append(token)
        self._since_left += 1
        if (place := self._place) is not None and place < len(self._text.tokens):
            is_hit, kind = self._text.tokens[place] == token, self._match.bit_length()
            self._chances[kind] += LEARNING_RATE * (is_hit - self._chances[kind])
            if is_hit:
                self._place, self._match = place + 1, min(self._match + 1, LONGEST_MATCH)
                return
            if self._match >= FOLLOWED:
                self._left_at, self._since_left = place, 0
        self._place, self._match = self._find_pair() or self._find_nearby(token) or (None, 0)

    def guesses(self) -> Iterator[Guess]:
        tokens, place, match = self._text.tokens, self._place, self._match
        while place is not None and place < len(tokens) and tokens[place] != GAP:
            yield tokens[place], self._chances[match.bit_length()]
            place, match = place + 1, min(match + 1, LONGEST_MATCH)

    def _find_pair(self) -> tuple[int, int] | None:
        """The place with the longest match. Of equals, the next after where the text was left."""
        answer, tokens = self._answer, self._text.tokens
        if len(answer) < 2 or not (places := self._text.places.get((answer[-2], answer[-1]))):
            return None
        at = bisect_left(places, self._left_at)
        best = 0, 0
        for place in places[at : at + CANDIDATES] + places[max(0, at - CANDIDATES) : at][::-1]:
            match, most = 2, min(place, len(answer), LONGEST_MATCH)
            while match < most and tokens[place - match - 1] == answer[-match - 1]:
                match += 1
            if match > best[1]:
                best = place, match
        return best

    def _find_nearby(self, token: int) -> tuple[int, int] | None:
        """Just after an edit, one token is evidence enough, and at first even none."""
        if self._since_left >= NEARBY:
            return None
        with suppress(ValueError):
            return self._text.tokens.index(token, self._left_at, self._left_at + NEARBY) + 1, 1
        return None if self._since_left else (self._left_at + 1, 0)  # One token for another.


class Prediction(Lookup):
    """A text that the answer is expected to be, from its first token on."""

    def __init__(self, text: IndexedText) -> None:
        super().__init__(text)
        self._place, self._match = 0, LONGEST_MATCH // 2
        self._appeared: set[int] = set()  # The places at which the answer followed it.

    def follow(self, token: int) -> None:
        super().follow(token)
        if (place := self._place) is not None and self._match:
            self._appeared.update(range(place - min(self._match, len(self._answer), 2), place))

    def tally(self) -> tuple[int, int]:
        """How many of its tokens have appeared in the answer, and how many have not."""
        appeared = min(len(self._appeared), len(self._answer))
        return appeared, len(self._text.tokens) - appeared


class Repetition(Lookup):
    """The answer's own text so far. Its latest places are tried first."""

    def __init__(self) -> None:
        super().__init__(IndexedText())

    def follow(self, token: int) -> None:
        self._text.append(token)
        if self._since_left >= NEARBY:
            self._left_at = len(self._text.tokens)
        super().follow(token)

    def guesses(self) -> Iterator[Guess]:
        """A repeat that reaches the end of the answer begins again, as a loop does."""
        return cycle(super().guesses())
