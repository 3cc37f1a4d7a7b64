"""Transcribes a recording in windows. Each window begins where the last whole phrase ended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np

from inlaid import progress
from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.media import Audio, stream_audio
from inlaid.media.errors import warn
from inlaid.media.source import name_of
from inlaid.models.family import DecodingTask, TranscriptionParams
from inlaid.models.whisper.decoding import SpecialTokens
from inlaid.models.whisper.language_id import LanguageTracker
from inlaid.models.whisper.languages import code_of
from inlaid.models.whisper.longform import LongFormTranscript
from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE
from inlaid.models.whisper.vad import Samples
from inlaid.models.whisper.window import WindowDecoder
from inlaid.prompt import Tokenizer
from inlaid.results import Transcript
from inlaid.weights import Checkpoint

MOST_RANGES_NAMED = 5


class WhisperTranscriber:
    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        self._config = config
        self._settings = checkpoint.config | checkpoint.read_json("generation_config.json")

    def __call__(
        self,
        audio: Audio,
        params: TranscriptionParams,
        tokenizer: Tokenizer,
        run: Callable[[DecodingTask], None],
    ) -> Transcript:
        special = SpecialTokens.read(tokenizer, self._settings, self._config.vocab_size)
        languages = LanguageTracker(_pinned_language(params.language, special))
        longform = LongFormTranscript(
            WindowDecoder(self._config, special, params, tokenizer, run), languages
        )
        with closing(stream_audio(audio, SAMPLE_RATE, progress.callback.get())) as pieces:
            windows = _Windows(pieces, self._config.cross_tokens * ROW_SAMPLES)
            while len(window := windows.window()):
                windows.advance(longform.transcribe(window, windows.position, windows.has_more))
        if longform.unclear:
            loss = f"no words could be made out in the sound at {_format_ranges(longform.unclear)}"
            warn(name_of(audio.source, audio.modality), loss, "if it is speech, try a larger model")
        return Transcript(
            text="".join(longform.texts).strip(),
            language=languages.main,
            segments=longform.segments,
            duration=windows.position / SAMPLE_RATE,
        )


def _pinned_language(given: str | None, special: SpecialTokens) -> str | None:
    language = None if given is None else code_of(given)
    if not special.languages:
        if language not in (None, "en"):
            raise InputError("this model knows only English; use one without '.en' in its name")
        return "en"
    if language and language not in special.languages:
        raise InputError(f"this model does not know the language {language!r}")
    return language


def _format_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    named = [
        f"{a / SAMPLE_RATE:.0f}-{b / SAMPLE_RATE:.0f} s" for a, b in ranges[:MOST_RANGES_NAMED]
    ]
    return ", ".join(named) + f" and {len(ranges) - len(named)} more" * (len(ranges) > len(named))


class _Windows:
    """A window of `length` samples that slides over a stream of sound."""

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
