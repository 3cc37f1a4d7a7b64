"""Transcribes a recording: several stretches at once, and each of them window by window."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from math import ceil
from typing import NoReturn

from inlaid import cancellation, progress
from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.media import Audio, stream_audio
from inlaid.media.errors import warn
from inlaid.media.source import name_of
from inlaid.models.family import DecodingTask, Heard, R, Runner, T, TranscriptionParams
from inlaid.models.whisper.decoding import SpecialTokens
from inlaid.models.whisper.language_id import LanguageTracker
from inlaid.models.whisper.languages import code_of
from inlaid.models.whisper.longform import LONG_SILENCE, LongFormTranscript
from inlaid.models.whisper.stretches import Stretch, stretches
from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE
from inlaid.models.whisper.vad import Samples
from inlaid.models.whisper.window import WindowDecoder
from inlaid.prompt import Prompt, Tokenizer
from inlaid.results import Transcript
from inlaid.weights import Checkpoint

MOST_RANGES_NAMED = 5
STRETCHES_AT_ONCE = 8  # Their keys fit in the default cache.

_Finished = tuple[LongFormTranscript, LanguageTracker, int]  # With the position of its end.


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
        """The whole transcript, without word times. `run` decodes one task at a time."""
        heard = self.stream(audio, params._replace(words=False), tokenizer, _OneByOne(run))
        while True:
            try:
                next(heard)
            except StopIteration as end:
                return end.value

    def stream(
        self, audio: Audio, params: TranscriptionParams, tokenizer: Tokenizer, run: Runner
    ) -> Generator[Heard, None, Transcript]:
        special = SpecialTokens.read(tokenizer, self._settings, self._config.vocab_size)
        decoder = WindowDecoder(self._config, special, params, tokenizer, run)
        pinned = _pinned_language(params.language, special)
        recording = _Recording(audio, self._config.cross_tokens * ROW_SAMPLES)
        heard: list[Heard] = []
        with closing(recording.transcribe(decoder, LanguageTracker(pinned), run)) as found:
            for entry in found:
                heard.append(entry)
                yield entry
        if recording.unclear:
            loss = f"no words could be made out in the sound at {_format_ranges(recording.unclear)}"
            warn(name_of(audio.source, audio.modality), loss, "if it is speech, try a larger model")
        return Transcript(
            text="".join(text for _, text in heard).strip(),
            language=pinned
            or max(recording.spoken, key=recording.spoken.__getitem__, default=None),
            segments=[segment for segment, _ in heard],
            duration=recording.length / SAMPLE_RATE,
        )


class _OneByOne:
    """A `Runner` over a plain function: no stretches at once, and no alignment."""

    def __init__(self, run: Callable[[DecodingTask], None]) -> None:
        self._run = run

    def __call__(self, task: DecodingTask) -> None:
        self._run(task)

    def align(self, prompt: Prompt) -> NoReturn:
        raise NotImplementedError

    def map(self, function: Callable[[T], R], items: Iterable[T], at_once: int) -> Generator[R]:
        yield from map(function, items)


class _Recording:
    """The first stretch is heard alone, and settles the language. Each later one takes that over
    from the stretch `STRETCHES_AT_ONCE` before it, so no result depends on which ends first."""

    def __init__(self, audio: Audio, window: int) -> None:
        self.length = 0  # In samples, of what has been decoded so far.
        self.spoken: Counter[str] = Counter()
        self.unclear: list[tuple[int, int]] = []
        self._audio, self._window = audio, window
        self._share_read = 1.0
        self._allowances: list[float] = []  # Of searches for a language, after each stretch.
        self._counted = threading.Condition()

    def transcribe(
        self, decoder: WindowDecoder, languages: LanguageTracker, run: Runner
    ) -> Generator[Heard]:
        def whole(job: tuple[Stretch, LanguageTracker]) -> _Finished:
            stretch, own = job
            longform = LongFormTranscript(decoder, own)
            *_, end = self._slide(longform, stretch)
            return longform, own, end

        with closing(self._samples()) as samples:
            upcoming, given = stretches(samples, self._window), 0
            longform = LongFormTranscript(decoder, languages)
            for end in self._slide(longform, next(upcoming)):
                self._report(end)
                yield from longform.heard[given:]
                given = len(longform.heard)
            self._count(longform, languages)

            known = deque([languages] * STRETCHES_AT_ONCE)
            jobs = (
                (stretch, known.popleft().forked(partial(self._allowance_after, number)))
                for number, stretch in enumerate(upcoming)
            )
            with closing(run.map(whole, jobs, STRETCHES_AT_ONCE)) as finished:
                for longform, own, end in finished:
                    known.append(own)
                    self._count(longform, own)
                    self._report(end)
                    yield from longform.heard

    def _allowance_after(self, number: int) -> float:
        """Waits until that stretch has been counted."""
        with self._counted:
            while number >= len(self._allowances):
                cancellation.check()
                self._counted.wait(cancellation.POLL_SECONDS)
            return self._allowances[number]

    def _slide(self, longform: LongFormTranscript, stretch: Stretch) -> Iterator[int]:
        """Each window begins where the last whole phrase ended. Yields those positions."""
        position, rest = stretch
        while len(rest):
            used = longform.transcribe(rest[: self._window], position, len(rest) > self._window)
            position, rest = position + used, rest[used:]
            yield position

    def _samples(self) -> Generator[Samples]:
        def note(_: str, done: int, total: int) -> None:
            self._share_read = max(done, 1) / max(total, 1)

        with closing(stream_audio(self._audio, SAMPLE_RATE, note)) as pieces:
            for piece in pieces:
                self.length += len(piece)
                yield piece

    def _report(self, position: int) -> None:
        """The whole length is estimated from how much of the file has been read."""
        done, total = (ceil(n / SAMPLE_RATE) for n in (position, self.length / self._share_read))
        progress.callback.get()(f"Heard {done / 60:.1f} of {total / 60:.1f} min", done, total)

    def _count(self, longform: LongFormTranscript, languages: LanguageTracker) -> None:
        self.spoken += languages.spoken
        with self._counted:
            self._allowances.append(languages.searches_left())
            self._counted.notify_all()
        for start, end in longform.unclear:
            if self.unclear and start - self.unclear[-1][1] < LONG_SILENCE:
                start, _ = self.unclear.pop()
            self.unclear.append((start, end))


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
