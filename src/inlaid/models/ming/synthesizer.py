"""Splits a text into sentences. Each is a prompt for the talker, then one call of the vocoder."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import InputError
from inlaid.media.speech import Speech
from inlaid.models.family import SpeechChunk, SpeechParams
from inlaid.models.ming.codes import CodeBook
from inlaid.models.ming.composer import Composer
from inlaid.models.ming.sentences import split_sentences
from inlaid.models.ming.talker import END, Talker
from inlaid.models.ming.vocoder import MAX_CODES, Vocoder
from inlaid.models.ming.voices import Voice, load_voice, named_voice
from inlaid.prompt import Prompt, PromptBuilder

# The authors' sampling.
SAMPLING = {"temperature": 1.0, "top_k": 20, "min_tokens": 10, "max_tokens": 1024}
# With less of the context than this left for a sentence, it would be cut short.
LEAST_ROOM = 256


@dataclass(frozen=True)
class MingSynthesizer:
    talker: Talker
    book: CodeBook
    first_speech_id: int
    vocoder: Vocoder

    def working_bytes(self) -> int:
        return self.vocoder.working_bytes()

    def __call__(
        self, params: SpeechParams, prompts: PromptBuilder
    ) -> list[Callable[[], SpeechChunk]]:
        if params.opens_paths:
            voice = load_voice(params.voice, params.text)
        else:
            voice = named_voice(None if params.voice is None else str(params.voice), params.text)
        self.vocoder.check_voice(voice)
        first = self.first_speech_id
        reference = [first + i for i in self.book.to_ids(voice.codes)]
        compose = Composer(self.talker, prompts, first, voice, reference, params.thinker_states)
        if compose.length + LEAST_ROOM > prompts.context:
            raise InputError(
                f"the voice and any thinker_states take {compose.length:,} tokens, and a sentence "
                f"needs {LEAST_ROOM} more, but the context holds {prompts.context:,}; "
                "shorten them, or raise memory"
            )
        end = compose.markers[END]
        allowed = np.zeros(self.talker.choices, bool)
        allowed[first : first + self.book.size] = allowed[end] = True

        def chunk(sentence: str) -> SpeechChunk:
            return _Sentence(self, voice, prompts.from_rows(compose(sentence)), allowed, end)

        return [partial(chunk, piece) for piece in split_sentences(params.text, compose.fits)]


class _Sentence:
    def __init__(
        self,
        synthesizer: MingSynthesizer,
        voice: Voice,
        prompt: Prompt,
        allowed: NDArray[np.bool_],
        end: int,
    ) -> None:
        self.prompt, self.allowed, self.end = prompt, allowed, end
        self.sampling: Mapping[str, Any] = SAMPLING
        self._synthesizer, self._voice = synthesizer, voice
        self._codes: list[int] = []

    def add(self, token_id: int) -> bool:
        self._codes += self._synthesizer.book.to_codes(
            [token_id - self._synthesizer.first_speech_id]
        )
        return len(self._codes) < MAX_CODES

    def sound(self, seed: int) -> Generator[None, None, Speech]:
        codes, vocoder = self._codes[:MAX_CODES], self._synthesizer.vocoder
        samples = yield from vocoder(codes, self._voice, seed)
        return Speech(samples=samples.numpy().copy(), sample_rate=vocoder.sample_rate, codes=codes)
