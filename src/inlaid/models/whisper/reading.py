"""One pass of the decoder over one window: which tokens may follow which."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import CheckpointError, InlaidError
from inlaid.models.whisper.detection import Chances
from inlaid.models.whisper.languages import NAMES
from inlaid.prompt import Prompt, Tokenizer

Scores = NDArray[np.float32]

NEGLIGIBLE = 25  # A whole vocabulary that far below the best score adds less than a millionth.


@dataclass(frozen=True, eq=False)
class Marks:
    """The control tokens. Text lies below `end`, and timestamps from `first_time` on."""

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
    def read(cls, tokenizer: Tokenizer, settings: Mapping[str, Any], vocab_size: int) -> "Marks":
        def mark(name: str) -> int:
            if (token := tokenizer.id_of(f"<|{name}|>")) is None or token + 1 >= vocab_size:
                raise CheckpointError(
                    f"the model's tokenizer is not Whisper's: it lacks <|{name}|>"
                )
            return token

        end, first_time = mark("endoftext"), mark("notimestamps") + 1
        known = NAMES if settings.get("is_multilingual", vocab_size != 51_864) else ()
        languages = {code: tokenizer.id_of(f"<|{code}|>") for code in known}
        symbols = [token for token in settings.get("suppress_tokens") or () if token < end]
        return cls(
            end,
            start=mark("startoftranscript"),
            previous=mark("startofprev"),
            no_speech=first_time - 2,  # Its name differs between releases.
            first_time=first_time,
            tasks={task: mark(task) for task in ("transcribe", "translate")},
            languages={code: token for code, token in languages.items() if token is not None},
            banned=np.array([*symbols, *range(end + 1, first_time)], np.intp),
            latest_beginning=settings.get("max_initial_timestamp_index") or 50,
        )


class Reading:
    """The prompt ends at the start mark, whose scores tell the language and if anybody speaks.

    `choose_language` is given their chances. Without it, the reading ends there.
    """

    def __init__(
        self,
        prompt: Prompt,
        marks: Marks,
        choose_language: Callable[[Chances], str] | None,
        task: str,
        temperature: float,
        room: int,
    ) -> None:
        self.prompt = prompt
        self.language: str | None = None
        self.chances: Chances = {}  # Empty if the model knows only English.
        self.temperature = temperature
        self.no_speech = np.nan
        self.tokens: list[int] = []  # Timestamps and text.
        self.logprobs: list[float] = []  # One for each of those, and for the end mark.
        self.ran_over = False
        self._choose_language = choose_language
        self._marks = marks
        self._task = task
        self._room = room
        self._random = np.random.default_rng(round(10 * temperature))

    @property
    def logprob(self) -> float:
        """The mean for a token."""
        return float(np.mean(self.logprobs))

    def choose(self, logits: Scores) -> list[int]:
        marks = self._marks
        if not np.isfinite(logits.max()):
            raise InlaidError("the model's scores are not finite; try precision='fp32'")
        if np.isnan(self.no_speech):
            self.no_speech = np.exp(logits[marks.no_speech] - _log_total(logits))
            if marks.languages:
                self.chances = _chances(logits, marks.languages)
                if self._choose_language is None:
                    return []
                self.language = self._choose_language(self.chances)
                return [marks.languages[self.language], marks.tasks[self._task]]

        scores = self._allowed(logits)
        drawn: NDArray[Any] = scores
        if self.temperature:
            drawn = scores + self._random.gumbel(0, self.temperature, len(scores))
        token = int(drawn.argmax())
        self.logprobs.append(scores[token] - _log_total(scores))
        if token == marks.end:
            return []
        self.tokens.append(token)
        self.ran_over = len(self.tokens) >= self._room
        return [] if self.ran_over else [token]

    def _allowed(self, logits: Scores) -> Scores:
        """A transcript is `time text time`, over and over, and time never runs back."""
        marks, scores = self._marks, logits.copy()
        scores[marks.banned] = -np.inf
        others, times = scores[: marks.first_time], scores[marks.first_time :]
        stamps = [token - marks.first_time for token in self.tokens if token >= marks.first_time]
        is_open = len(stamps) % 2

        if not stamps:
            others[:] = times[marks.latest_beginning + 1 :] = -np.inf
        elif not is_open:
            others[: marks.end] = times[: stamps[-1]] = -np.inf
        elif self.tokens[-1] >= marks.first_time:
            times[:] = -np.inf
        else:
            times[: stamps[-1] + 1] = -np.inf
        # The chance that a time comes next is spread over many neighbours, so they count together.
        if _log_total(times) > others.max():
            others[:] = -np.inf
        return scores


def _chances(logits: Scores, languages: Mapping[str, int]) -> Chances:
    scores = logits[list(languages.values())]
    chances = zip(languages, np.exp(scores - _log_total(scores)).tolist(), strict=True)
    return dict(sorted(chances, key=lambda pair: -pair[1]))


def _log_total(scores: Scores) -> float:
    if (top := float(scores.max())) == -np.inf:
        return top
    return top + float(np.log(np.exp(scores[scores > top - NEGLIGIBLE] - top).sum()))
