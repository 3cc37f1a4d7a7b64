"""A recording of any length, a window at a time. Each begins where the last whole phrase ended.

Whisper often stops at a pause, at music or at a change of language, and passes over what follows.
So a window accounts only for the sound that its phrases cover, and the rest is heard again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np

from inlaid import cancellation, progress
from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.media import Audio, stream_audio
from inlaid.media.refusal import warn
from inlaid.media.source import name_of
from inlaid.models.family import Listening, Steering
from inlaid.models.whisper.detection import (
    LanguageTracker,
    is_mixed,
    sounds_like_noise,
    sounds_like_speech,
)
from inlaid.models.whisper.hearing import NO_SPEECH, Decoding, Hearing
from inlaid.models.whisper.languages import code_of
from inlaid.models.whisper.quiet import Activity, Samples
from inlaid.models.whisper.reading import Marks
from inlaid.models.whisper.segments import Phrase
from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE
from inlaid.prompt import Tokenizer
from inlaid.results import Segment, Transcript
from inlaid.weights import Checkpoint

# In samples. The model must begin its first phrase within a second, whatever it hears.
LONG_SILENCE, MARGIN, LEAST_ADVANCE = 2 * SAMPLE_RATE, SAMPLE_RATE // 5, SAMPLE_RATE
LEAST_HALVED = 8 * SAMPLE_RATE  # A window that failed is halved if it is this long.
OVERLAP = 0.1  # Of a window without speech, in case some begins at its very end.
# Seconds of syllables outside every phrase that are worth hearing again: after the last phrase,
# and between two, where the times of both may be off.
MISSED_AFTER, MISSED_BETWEEN = 0.2, 0.4
SPARSE_TOKENS_PER_SECOND = 1  # Speech has three or more.
# A phrase may be in another language if its logprob is under this, and so far under the best one's.
ODD_LOGPROB, ODD_DISTANCE = -0.5, 0.3
LEAST_NOISE_SECONDS = 3  # A word or two do not show their language either.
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
        session = _Session(Decoding(self._config, marks, asked, tokenizer, run), languages)
        with closing(stream_audio(audio, SAMPLE_RATE, progress.listener.get())) as pieces:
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


class _Session:
    """Gathers a transcript. Positions are in samples: `position` in the recording, and all others
    in the window."""

    def __init__(self, decoding: Decoding, languages: LanguageTracker) -> None:
        self.segments: list[Segment] = []
        self.spellings: list[str] = []  # The segments' texts, with the spaces that join them.
        self.unclear: list[tuple[int, int]] = []  # What may be speech, but was left out.
        self._decoding, self._languages = decoding, languages
        self._passed_over = 0  # Before here, the model has once chosen to write nothing.

    def hear(self, window: Samples, position: int, has_more: bool = False) -> int:
        """Write down the window's beginning, and return how many of its samples that accounts for.

        With `has_more`, a word may be cut off at its end.
        """
        cancellation.check()
        length = len(window)
        if not window.any():
            return length - MARGIN * has_more
        sound = Activity(window)
        if (silence := sound.first_sound()) > LONG_SILENCE:
            return silence - MARGIN
        if silence == length:
            return length
        seconds = sound.speech_seconds()
        hearing = self._decoding.hear(sound.samples, lambda p: self._languages.choose(p, seconds))
        is_second_look = position + length <= self._passed_over

        if length >= LEAST_HALVED and _has_failed(hearing, seconds):
            self._passed_over = max(self._passed_over, position + length)
            return self.hear(window[: sound.quietest(length // 3, 2 * length // 3)], position)
        is_noise = hearing.is_noise and seconds >= LEAST_NOISE_SECONDS
        if hearing.is_silent or is_noise or (is_second_look and _is_made_up(hearing, sound)):
            used = length - round(OVERLAP * length) * has_more
            if hearing.reading.no_speech <= NO_SPEECH and not is_second_look:
                self._note_unclear(position, position + used)
            return used

        phrases, used = _whole_phrases(hearing, sound, has_more)
        if hearing.is_believed and is_mixed(hearing.reading.chances):
            cut = _likeliest_change(phrases, used, sound)
            if cut is not None and self._languages.may_search():
                return self.hear(window[:cut], position)
        if used < length:
            self._passed_over = max(self._passed_over, position + length)
        self._write(hearing, phrases, window, sound, position, used)
        # A long silence comes next, once the last word has died away.
        resumes = sound.first_sound(sound.next_pause(used) + MARGIN)
        return resumes - MARGIN if resumes - used > LONG_SILENCE else used

    def _write(
        self,
        hearing: Hearing,
        phrases: list[Phrase],
        window: Samples,
        sound: Activity,
        position: int,
        used: int,
    ) -> None:
        """Add the phrases as segments, and between them any speech that the reading skipped."""
        reading, covered = hearing.reading, None
        language = reading.language or "en"
        for phrase in phrases:
            start, end = phrase.start, min(phrase.end or used, used)
            if covered is not None and hearing.is_believed:
                skipped = sound.speech_seconds(sound.next_pause(covered), start - MARGIN)
                if skipped >= MISSED_BETWEEN:
                    self._passed_over = max(self._passed_over, position + start)
                    self._hear_alone(window[covered:start], position + covered)
            covered = end
            begins = sound.first_sound(max(0, start - MARGIN))
            if start >= end or not phrase.text.strip() or begins >= min(end + MARGIN, len(window)):
                continue
            seconds = sound.speech_seconds(start, end)
            if end - start < len(window) and self._is_foreign(phrase, hearing, sound):
                count = len(self.segments)
                self._hear_alone(window[start:end], position + start)
                if len(self.segments) > count:
                    continue
            if begins - start > 3 * MARGIN:  # The model counts a silence in with what follows it.
                start = begins - MARGIN
            self._languages.record(language, reading.chances, seconds, hearing.is_believed)
            self.spellings.append(phrase.text)
            self.segments.append(
                Segment(
                    start=(position + start) / SAMPLE_RATE,
                    end=(position + end) / SAMPLE_RATE,
                    text=phrase.text.strip(),
                    token_ids=phrase.token_ids,
                    logprob=reading.logprob,
                    no_speech=float(reading.no_speech),
                    temperature=reading.temperature,
                    language=language,
                )
            )

    def _hear_alone(self, stretch: Samples, position: int) -> None:
        done = 0
        while done < len(stretch):
            done += self.hear(stretch[done:], position + done)

    def _is_foreign(self, phrase: Phrase, hearing: Hearing, sound: Activity) -> bool:
        """A window's chances may not show a single phrase in another language, but the model is
        less sure of its words, which it translated. Such a phrase is tested alone."""
        language = hearing.reading.language
        seconds = sound.speech_seconds(phrase.start, phrase.end)
        best = max(other.logprob for other in hearing.phrases if other.text)
        is_odd = seconds >= 1 and phrase.logprob < min(ODD_LOGPROB, best - ODD_DISTANCE)
        if not (language and is_odd and hearing.is_believed and self._languages.may_search()):
            return False
        chances = self._decoding.chances(sound.samples[phrase.start : phrase.end])
        return self._languages.change_from(language, chances, seconds) is not None

    def _note_unclear(self, start: int, end: int) -> None:
        if self.unclear and start - self.unclear[-1][1] < LONG_SILENCE:
            start, _ = self.unclear.pop()
        self.unclear.append((start, end))


def _is_sparse(hearing: Hearing, seconds: float) -> bool:
    return sum(len(p.token_ids) for p in hearing.phrases) < SPARSE_TOKENS_PER_SECOND * seconds


def _has_failed(hearing: Hearing, seconds: float) -> bool:
    """Whether there seems to be speech in it that the reading did not get at."""
    reading = hearing.reading
    if not (sounds_like_speech(reading.chances) if reading.chances else not hearing.is_silent):
        return False
    is_lacking = hearing.is_silent or (not hearing.is_believed and _is_sparse(hearing, seconds))
    is_stuck = reading.ran_over and reading.temperature < 0.2 and len(hearing.phrases) < 2
    return seconds >= MISSED_BETWEEN and (is_lacking or is_stuck)


def _is_made_up(hearing: Hearing, sound: Activity) -> bool:
    """For sound that the model passed over before. Made to write something, it says "Thank you"."""
    reading = hearing.reading
    if reading.no_speech > NO_SPEECH:
        return True
    if sounds_like_noise(reading.chances) or not hearing.is_believed:
        return _is_sparse(hearing, max(5, sound.speech_seconds()))
    return False


def _whole_phrases(hearing: Hearing, sound: Activity, has_more: bool) -> tuple[list[Phrase], int]:
    """The phrases that the window did not cut off, and how many samples they account for."""
    length = len(sound.samples)
    *whole, last = hearing.phrases
    if last.end is None:
        if whole and (end := whole[-1].end or 0) >= LEAST_ADVANCE:
            return whole, min(end, length)
        if last.text.strip() or not whole:
            return hearing.phrases, length
    end = max(last.end or whole[-1].end or 0, MARGIN)
    pause = sound.next_pause(end)
    is_cut = has_more and end < length - MARGIN and sound.speech_seconds(length - MARGIN) > 0
    if hearing.is_believed and (is_cut or sound.speech_seconds(pause + MARGIN) >= MISSED_AFTER):
        return hearing.phrases, min(end, length)
    return hearing.phrases, length


def _likeliest_change(phrases: list[Phrase], used: int, sound: Activity) -> int | None:
    """Where to cut a window that seems to hold two languages; None if it is too short for two."""
    length = len(sound.samples)

    def has_speech_around(cut: int) -> bool:
        return min(sound.speech_seconds(0, cut), sound.speech_seconds(cut)) >= 1

    if used < length and has_speech_around(used):  # The model tends to stop there.
        return used
    changes = [
        (abs(one.logprob - other.logprob) + min(1, (other.start - one.end) / SAMPLE_RATE), one.end)
        for one, other in pairwise(phrases)
        if one.end and other.text and has_speech_around(one.end)
    ]
    if changes:  # The first that is nearly the largest. What follows it is judged in its turn.
        return next(cut for score, cut in changes if score >= 0.75 * max(changes)[0])
    cut = sound.quietest(length // 4, 3 * length // 4)
    return cut if has_speech_around(cut) else None
