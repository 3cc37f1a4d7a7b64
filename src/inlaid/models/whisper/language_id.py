"""Language identification: chooses the language in which each stretch of sound is decoded."""

from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy

LanguageProbs = Mapping[str, float]  # By language code, likeliest first. They sum to 1.

LIKELY, CONFIDENT = 0.4, 0.6
RIVAL = 0.1  # On clear speech in one language, no other comes near this.
ODDS = 8  # A change needs the new language to be this many times likelier than the old one.
BRIEF_SECONDS, CONFIDENT_IF_BRIEF = 1.0, 0.9
# Whisper wavers between these on one speaker's speech, so that says nothing of a change.
KIN = ({"hi", "ur"}, {"id", "ms", "jw", "su"}, {"no", "nn"}, {"bs", "hr", "sr"}, {"zh", "yue"})
# Searching a window for a second language takes passes of the encoder. SEARCHES may fail, and one
# more for each PHRASES_PER_SEARCH phrases. A search that succeeds restores the allowance.
SEARCHES, PHRASES_PER_SEARCH = 3, 150


class LanguageTracker:
    """Keeps to one language until there is confident evidence of another."""

    def __init__(self, pinned: str | None) -> None:
        self._pinned = pinned
        self._settled: str | None = None
        self._votes: dict[str, float] = {}  # Summed probabilities, until one is confident.
        self.spoken: Counter[str] = Counter()  # For how long, in hundredths of a second.
        self._searches: float = SEARCHES
        self._allowance: Callable[[], float] | None = None

    def forked(self, allowance: Callable[[], float]) -> "LanguageTracker":
        """A tracker for later sound, which begins with this one's language. `allowance` waits for
        the earlier sound and gives the searches that it left, so it is called only when needed."""
        fork = copy(self)
        fork.spoken, fork._searches, fork._allowance = Counter(), 0, allowance
        return fork

    def searches_left(self) -> float:
        if self._allowance:
            self._searches = min(SEARCHES, self._searches + self._allowance())
            self._allowance = None
        return self._searches

    def choose(self, probs: LanguageProbs, seconds: float) -> str:
        """The language for a stretch that holds `seconds` of speech."""
        if self._pinned:
            return self._pinned
        if self._settled:
            return self.change_from(self._settled, probs, seconds) or self._settled
        if _is_certain(probs, seconds):
            return next(iter(probs))
        return max(probs, key=lambda code: probs[code] + self._votes.get(code, 0))

    def change_from(self, language: str, probs: LanguageProbs, seconds: float) -> str | None:
        best = next(iter(probs))
        is_clear = _is_certain(probs, seconds) and probs[best] > ODDS * probs[language]
        return best if is_clear and not _are_kin(best, language) else None

    def second_choice(self, language: str, probs: LanguageProbs) -> str | None:
        """The language to try if a stretch makes no sense in `language`."""
        best = next(iter(probs), language)
        if self._pinned or best == language or probs[best] < max(LIKELY, 2 * probs[language]):
            return None
        return best

    def record(
        self, language: str, probs: LanguageProbs, seconds: float, is_confident: bool
    ) -> None:
        """Counts a transcribed phrase. Only a confident phrase can settle the language."""
        self.spoken[language] += 1 + round(100 * seconds * is_confident)
        self._searches = min(SEARCHES, self._searches + 1 / PHRASES_PER_SEARCH)
        if not (is_confident and probs):
            return
        if self._settled not in (None, language):
            self._searches = SEARCHES
        if self._settled or _is_certain(probs, seconds):
            self._settled = language
        else:
            self._votes = {code: p + self._votes.get(code, 0) for code, p in probs.items()}

    def may_search(self) -> bool:
        """Whether another search for a second language is allowed. If so, it is counted."""
        if self._pinned or self.searches_left() < 1:
            return False
        self._searches -= 1
        return True


def is_mixed(probs: LanguageProbs) -> bool:
    """Whether the probability is split, as it is when a window holds two languages."""
    best = next(iter(probs), "")
    return any(p > RIVAL and not _are_kin(code, best) for code, p in probs.items())


def sounds_like_speech(probs: LanguageProbs) -> bool:
    """Whether one or two languages stand out. That holds even for a few words amid music."""
    return sum([*probs.values()][:2]) > 0.8


def sounds_like_noise(probs: LanguageProbs) -> bool:
    """Whether the probability is spread over many languages."""
    likeliest = [*probs.values()][:3]
    return bool(likeliest) and likeliest[0] < CONFIDENT and sum(likeliest) < 0.85


def _is_certain(probs: LanguageProbs, seconds: float) -> bool:
    least = CONFIDENT_IF_BRIEF if seconds < BRIEF_SECONDS else CONFIDENT
    return next(iter(probs.values())) >= least


def _are_kin(one: str, other: str) -> bool:
    return one == other or any(one in group and other in group for group in KIN)
