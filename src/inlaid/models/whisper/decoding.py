"""One pass of the decoder over one window, under Whisper's rules for timestamps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import CheckpointError, InlaidError
from inlaid.models.whisper.language_id import LanguageProbs
from inlaid.models.whisper.languages import NAMES
from inlaid.prompt import Prompt, Tokenizer

Scores = NDArray[np.float32]

NEGLIGIBLE = 25  # A whole vocabulary that far below the best score adds less than a millionth.


@dataclass(frozen=True, eq=False)
class SpecialTokens:
    """Ids of the special tokens. Text lies below `end`, and timestamps from `first_time` on."""

    end: int
    start: int
    previous: int
    no_speech: int
    first_time: int
    tasks: Mapping[str, int]
    languages: Mapping[str, int]  # Empty if the model knows only English.
    banned: NDArray[np.intp]
    latest_beginning: int  # In steps of the timestamps.

    @classmethod
    def read(
        cls, tokenizer: Tokenizer, settings: Mapping[str, Any], vocab_size: int
    ) -> "SpecialTokens":
        def id_of(name: str) -> int:
            if (token := tokenizer.id_of(f"<|{name}|>")) is None or token + 1 >= vocab_size:
                raise CheckpointError(
                    f"the model's tokenizer is not Whisper's: it lacks <|{name}|>"
                )
            return token

        end, first_time = id_of("endoftext"), id_of("notimestamps") + 1
        known = NAMES if settings.get("is_multilingual", vocab_size != 51_864) else ()
        languages = {code: tokenizer.id_of(f"<|{code}|>") for code in known}
        symbols = [token for token in settings.get("suppress_tokens") or () if token < end]
        return cls(
            end,
            start=id_of("startoftranscript"),
            previous=id_of("startofprev"),
            no_speech=first_time - 2,  # Its name differs between releases.
            first_time=first_time,
            tasks={task: id_of(task) for task in ("transcribe", "translate")},
            languages={code: token for code, token in languages.items() if token is not None},
            banned=np.array([*symbols, *range(end + 1, first_time)], np.intp),
            latest_beginning=settings.get("max_initial_timestamp_index") or 50,
        )


class DecodingPass:
    """Chooses the tokens of one pass. The prompt ends at the start token, whose logits give the
    probability of each language and of no speech.

    `choose_language` picks the language from those. If it is None, the pass ends there.
    """

    def __init__(
        self,
        prompt: Prompt,
        special: SpecialTokens,
        choose_language: Callable[[LanguageProbs], str] | None,
        task: str,
        temperature: float,
        room: int,
    ) -> None:
        self.prompt = prompt
        self.language: str | None = None
        self.language_probs: LanguageProbs = {}  # Empty if the model knows only English.
        self.temperature = temperature
        self.no_speech = np.nan
        self.tokens: list[int] = []  # Timestamps and text.
        self.logprobs: list[float] = []  # One for each of those, and for the end token.
        self.ran_over = False
        self._choose_language = choose_language
        self._special = special
        self._task = task
        self._room = room
        self._random = np.random.default_rng(round(10 * temperature))

    @property
    def logprob(self) -> float:
        """The mean logprob of the tokens."""
        return float(np.mean(self.logprobs))

    def choose(self, logits: Scores) -> list[int]:
        special = self._special
        if not np.isfinite(logits.max()):
            raise InlaidError("the model's scores are not finite; try precision='fp32'")
        if np.isnan(self.no_speech):
            self.no_speech = np.exp(logits[special.no_speech] - _log_total(logits))
            if special.languages:
                self.language_probs = _language_probs(logits, special.languages)
                if self._choose_language is None:
                    return []
                self.language = self._choose_language(self.language_probs)
                return [special.languages[self.language], special.tasks[self._task]]

        scores = self._allowed(logits)
        drawn: NDArray[Any] = scores
        if self.temperature:
            drawn = scores + self._random.gumbel(0, self.temperature, len(scores))
        token = int(drawn.argmax())
        self.logprobs.append(scores[token] - _log_total(scores))
        if token == special.end:
            return []
        self.tokens.append(token)
        self.ran_over = len(self.tokens) >= self._room
        return [] if self.ran_over else [token]

    def _allowed(self, logits: Scores) -> Scores:
        """Masks the logits so that the output repeats `time text time`, and never runs back."""
        special, scores = self._special, logits.copy()
        scores[special.banned] = -np.inf
        others, times = scores[: special.first_time], scores[special.first_time :]
        stamps = [
            token - special.first_time for token in self.tokens if token >= special.first_time
        ]
        is_open = len(stamps) % 2

        if not stamps:
            others[:] = times[special.latest_beginning + 1 :] = -np.inf
        elif not is_open:
            others[: special.end] = times[: stamps[-1]] = -np.inf
        elif self.tokens[-1] >= special.first_time:
            times[:] = -np.inf
        else:
            times[: stamps[-1] + 1] = -np.inf
        # A timestamp's probability is spread over its neighbours, so they count together.
        if _log_total(times) > others.max():
            others[:] = -np.inf
        return scores


def _language_probs(logits: Scores, languages: Mapping[str, int]) -> LanguageProbs:
    scores = logits[list(languages.values())]
    pairs = zip(languages, np.exp(scores - _log_total(scores)).tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _log_total(scores: Scores) -> float:
    if (top := float(scores.max())) == -np.inf:
        return top
    return top + float(np.log(np.exp(scores[scores > top - NEGLIGIBLE] - top).sum()))
