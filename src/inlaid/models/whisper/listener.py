"""A recording of any length, a window at a time. Each begins where the last whole phrase ended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np

from inlaid import progress
from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.media import Audio, stream_audio
from inlaid.media.errors import warn
from inlaid.media.source import name_of
from inlaid.models.family import Listening, Steering
from inlaid.models.whisper.detection import (
    LanguageTracker,
)
from inlaid.models.whisper.hearing import Decoding
from inlaid.models.whisper.languages import code_of
from inlaid.models.whisper.quiet import Samples
from inlaid.models.whisper.reading import Marks
from inlaid.models.whisper.session import Session
from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE
from inlaid.prompt import Tokenizer
from inlaid.results import Transcript
from inlaid.weights import Checkpoint

MOST_RANGES_NAMED = 5


class Listener:
    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        self._config = config
        self._settings = checkpoint.config | checkpoint.read_json("generation_config.json")

    def __call__(
        self, audio: Audio, asked: Listening, tokenizer: Tokenizer, run: Callable[[Steering], None]
    ) -> Transcript:
        marks = Marks.read(tokenizer, self._settings, self._config.vocab_size)
        languages = LanguageTracker(_pinned_language(asked.language, marks))
        session = Session(Decoding(self._config, marks, asked, tokenizer, run), languages)
        with closing(stream_audio(audio, SAMPLE_RATE, progress.callback.get())) as pieces:
            tape = _Tape(pieces, self._config.cross_tokens * ROW_SAMPLES)
            while len(window := tape.window()):
                tape.advance(session.hear(window, tape.position, tape.has_more))
        if session.unclear:
            loss = f"no words could be made out in the sound at {_spelled(session.unclear)}"
            warn(name_of(audio.source, audio.modality), loss, "if it is speech, try a larger model")
        return Transcript(
            text="".join(session.spellings).strip(),
            language=languages.main,
            segments=session.segments,
            duration=tape.position / SAMPLE_RATE,
        )


def _pinned_language(asked: str | None, marks: Marks) -> str | None:
    language = None if asked is None else code_of(asked)
    if not marks.languages:
        if language not in (None, "en"):
            raise InputError("this model knows only English; use one without '.en' in its name")
        return "en"
    if language and language not in marks.languages:
        raise InputError(f"this model does not know the language {language!r}")
    return language


def _spelled(ranges: Sequence[tuple[int, int]]) -> str:
    named = [
        f"{a / SAMPLE_RATE:.0f}-{b / SAMPLE_RATE:.0f} s" for a, b in ranges[:MOST_RANGES_NAMED]
    ]
    return ", ".join(named) + f" and {len(ranges) - len(named)} more" * (len(ranges) > len(named))


class _Tape:
    def __init__(self, pieces: Iterator[Samples], length: int) -> None:
        self.position = 0
        self._pieces = pieces
        self._length = length
        self._ahead = np.empty(0, np.float32)

    @property
    def has_more(self) -> bool:
        """Whether sound follows the current window."""
        return len(self._ahead) > self._length

    def window(self) -> Samples:
        parts = [self._ahead]
        while (
            sum(map(len, parts)) <= self._length and (more := next(self._pieces, None)) is not None
        ):
            parts.append(more)
        self._ahead = np.concatenate(parts)
        return self._ahead[: self._length]

    def advance(self, samples: int) -> None:
        self.position += samples
        self._ahead = self._ahead[samples:]
