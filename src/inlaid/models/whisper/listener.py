"""A recording of any length, a window at a time. Each begins where the last whole phrase ended."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from inlaid import progress
from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.media import Audio, stream_audio
from inlaid.models.family import Listening, Steering
from inlaid.models.whisper import segments
from inlaid.models.whisper.languages import code_of
from inlaid.models.whisper.quiet import sounding
from inlaid.models.whisper.reading import Marks, Reading
from inlaid.models.whisper.segments import Phrase
from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE
from inlaid.prompt import Prompt, Span, Tokenizer, digest_of
from inlaid.results import Segment, Transcript
from inlaid.weights import Checkpoint

Samples = NDArray[np.float32]

RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Whisper's authors' bounds: on the chance that nobody speaks, and on a token's mean logprob.
NO_SPEECH, UNSURE = 0.6, -1.0
# In samples. The model must begin its first phrase within a second, whatever it hears.
LONG_SILENCE, MARGIN, LEAST_ADVANCE = 2 * SAMPLE_RATE, SAMPLE_RATE // 5, SAMPLE_RATE


class Listener:
    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        self._config = config
        self._settings = checkpoint.config | checkpoint.read_json("generation_config.json")

    def __call__(
        self, audio: Audio, asked: Listening, tokenizer: Tokenizer, run: Callable[[Steering], None]
    ) -> Transcript:
        marks = Marks.read(tokenizer, self._settings, self._config.vocab_size)
        session = _Session(self._config, marks, asked, tokenizer, run)
        found: list[Segment] = []
        with closing(stream_audio(audio, SAMPLE_RATE, progress.listener.get())) as pieces:
            tape = _Tape(pieces, self._config.cross_tokens * ROW_SAMPLES)
            while len(window := tape.window()):
                said, used = session.hear(window, tape.position)
                found += said
                tape.advance(used)
        return Transcript(
            text="".join(session.spellings).strip(),
            language=session.language,
            segments=found,
            duration=tape.position / SAMPLE_RATE,
        )


class _Tape:
    def __init__(self, pieces: Iterator[Samples], length: int) -> None:
        self.position = 0
        self._pieces = pieces
        self._length = length
        self._ahead = np.empty(0, np.float32)

    def window(self) -> Samples:
        parts = [self._ahead]
        while (
            sum(map(len, parts)) < self._length and (more := next(self._pieces, None)) is not None
        ):
            parts.append(more)
        self._ahead = np.concatenate(parts)
        return self._ahead[: self._length]

    def advance(self, samples: int) -> None:
        self.position += samples
        self._ahead = self._ahead[samples:]


class _Session:
    def __init__(
        self,
        config: DecoderConfig,
        marks: Marks,
        asked: Listening,
        tokenizer: Tokenizer,
        run: Callable[[Reading], None],
    ) -> None:
        self._config, self._marks, self._tokenizer, self._run = config, marks, tokenizer, run
        self._task = "translate" if asked.translate else "transcribe"
        self._temperature = asked.temperature
        self.spellings: list[str] = []  # The segments' texts, with the spaces that join them.
        self.language = None if asked.language is None else code_of(asked.language)
        if not marks.languages:
            if self.language not in (None, "en"):
                raise InputError("this model knows only English; use one without '.en' in its name")
            self.language = "en"
        elif self.language and self.language not in marks.languages:
            raise InputError(f"this model does not know the language {self.language!r}")

        self._room = config.context - config.cross_slots
        hints = tokenizer.encode(tokenizer.escape(f" {asked.prompt.strip()}"))
        if len(hints := [token for token in hints if token < marks.end]) >= self._room // 2:
            raise InputError(
                f"the prompt has {len(hints)} tokens; it may have {self._room // 2 - 1}"
            )
        self._opening = [*([marks.previous, *hints] if asked.prompt.strip() else []), marks.start]

    def hear(self, window: Samples, position: int) -> tuple[list[Segment], int]:
        """What is said in the window, and how many of its samples that accounts for."""
        heard, length = sounding(window), len(window)
        silence = int(heard.argmax()) * ROW_SAMPLES if heard.any() else length
        if silence > LONG_SILENCE:
            return [], silence - MARGIN
        if not heard.any():
            return [], length
        reading, phrases = self._best_reading(window)
        if _is_silent(reading):
            return [], length
        self.language = reading.language

        used = length
        *whole, last = phrases
        if last.end is None and whole and (end := whole[-1].end or 0) >= LEAST_ADVANCE:
            phrases, used = whole, min(end, length)
        found = []
        for start, stated_end, token_ids, text in phrases:
            end = min(stated_end or used, used)
            near = heard[max(0, start - MARGIN) // ROW_SAMPLES : (end + MARGIN) // ROW_SAMPLES]
            if start < end and text.strip() and near.any():
                self.spellings.append(text)
                found.append(
                    Segment(
                        start=(position + start) / SAMPLE_RATE,
                        end=(position + end) / SAMPLE_RATE,
                        text=text.strip(),
                        token_ids=token_ids,
                        logprob=reading.logprob,
                        no_speech=float(reading.no_speech),
                        temperature=reading.temperature,
                    )
                )
        return found, used

    def _best_reading(self, window: Samples) -> tuple[Reading, list[Phrase]]:
        """One that loops is tried again with more chance in it, on the sound's cached keys."""
        slots = self._config.cross_slots
        span = Span("audio", digest_of(window), slots, window)
        prompt = Prompt([0] * slots + self._opening, [span])

        def read(temperature: float) -> tuple[Reading, list[Phrase], bool]:
            room = self._room - len(self._opening) - 2  # For the language and the task.
            reading = Reading(prompt, self._marks, self.language, self._task, temperature, room)
            self._run(reading)
            phrases = [
                *segments.phrases_of(reading.tokens, self._marks.first_time, self._tokenizer)
            ]
            return reading, phrases, segments.loops(phrases, len(window))

        first, first_phrases, loops = read(self._temperature)
        if not loops or _is_silent(first):
            return first, first_phrases
        for temperature in (t for t in RETRY_TEMPERATURES if t > self._temperature):
            reading, phrases, loops = read(temperature)
            if not loops and reading.logprob > UNSURE:
                return reading, phrases
        # If it came to an end by itself, the repeats were probably spoken.
        if first.ran_over:
            first_phrases = segments.without_repeats(first_phrases, self._tokenizer)
        return first, first_phrases


def _is_silent(reading: Reading) -> bool:
    return reading.no_speech > NO_SPEECH and reading.logprob < UNSURE
