"""Which language each stretch of a recording is read in."""

from collections import Counter
from collections.abc import Mapping

Chances = Mapping[str, float]  # By language code, likeliest first. They sum to 1.

LIKELY, CONFIDENT = 0.4, 0.6
RIVAL = 0.1  # On clear speech in one language, no other comes near this.
ODDS = 8  # A change needs the new language to be this many times likelier than the old one.
BRIEF_SECONDS, CONFIDENT_IF_BRIEF = 1.0, 0.9
# Whisper wavers between these on one speaker's speech, so that says nothing of a change.
KIN = ({"hi", "ur"}, {"id", "ms", "jw", "su"}, {"no", "nn"}, {"bs", "hr", "sr"}, {"zh", "yue"})
# Searching a window for a second language takes passes of the encoder. A search that finds one is
# free; of those in vain there are this many, and then one more for each so many phrases.
SEARCHES, PHRASES_PER_SEARCH = 3, 150


class LanguageTracker:
    """Keeps to one language until there is confident evidence of another."""

    def __init__(self, pinned: str | None) -> None:
        self._pinned = pinned
        self._settled: str | None = None
        self._votes: dict[str, float] = {}  # The chances so far, while none was confident.
        self._seconds: Counter[str] = Counter()
        self._searches: float = SEARCHES

    @property
    def main(self) -> str | None:
        """The one that was spoken for longest."""
        return self._pinned or max(self._seconds, key=self._seconds.__getitem__, default=None)

    def choose(self, chances: Chances, seconds: float) -> str:
        """For a stretch that has so many seconds of speech."""
        if self._pinned:
            return self._pinned
        if self._settled:
            return self.change_from(self._settled, chances, seconds) or self._settled
        if _is_confident(chances, seconds):
            return next(iter(chances))
        return max(chances, key=lambda code: chances[code] + self._votes.get(code, 0))

    def change_from(self, language: str, chances: Chances, seconds: float) -> str | None:
        best = next(iter(chances))
        is_clear = _is_confident(chances, seconds) and chances[best] > ODDS * chances[language]
        return best if is_clear and not _are_kin(best, language) else None

    def second_choice(self, language: str, chances: Chances) -> str | None:
        """The one to try if a stretch makes no sense in `language`."""
        best = next(iter(chances), language)
        if self._pinned or best == language or chances[best] < max(LIKELY, 2 * chances[language]):
            return None
        return best

    def record(self, language: str, chances: Chances, seconds: float, is_believed: bool) -> None:
        """Note a phrase that was written down. Words that are not believed settle nothing."""
        self._seconds[language] += 1 + round(100 * seconds * is_believed)
        self._searches = min(SEARCHES, self._searches + 1 / PHRASES_PER_SEARCH)
        if not (is_believed and chances):
            return
        if self._settled not in (None, language):
            self._searches = SEARCHES
        if self._settled or _is_confident(chances, seconds):
            self._settled = language
        else:
            self._votes = {code: p + self._votes.get(code, 0) for code, p in chances.items()}

    def may_search(self) -> bool:
        """Whether another search can be afforded. Asking spends it."""
        if self._pinned or self._searches < 1:
            return False
        self._searches -= 1
        return True


def is_mixed(chances: Chances) -> bool:
    """The chances are split, as they are when a window holds two languages."""
    best = next(iter(chances), "")
    return any(p > RIVAL and not _are_kin(code, best) for code, p in chances.items())


def sounds_like_speech(chances: Chances) -> bool:
    """Some language stands out, or two do. That holds even for a few words amid music."""
    return sum([*chances.values()][:2]) > 0.8


def sounds_like_noise(chances: Chances) -> bool:
    """The chances are spread over many languages."""
    likeliest = [*chances.values()][:3]
    return bool(likeliest) and likeliest[0] < CONFIDENT and sum(likeliest) < 0.85


def _is_confident(chances: Chances, seconds: float) -> bool:
    least = CONFIDENT_IF_BRIEF if seconds < BRIEF_SECONDS else CONFIDENT
    return next(iter(chances.values())) >= least


def _are_kin(one: str, other: str) -> bool:
    return one == other or any(one in group and other in group for group in KIN)
