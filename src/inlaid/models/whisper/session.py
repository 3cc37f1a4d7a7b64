"""From windows of sound to segments, leaving no speech unaccounted for.

Whisper often stops at a pause, at music or at a change of language, and passes over what follows.
So a window accounts only for the sound that its phrases cover, and the rest is heard again.
"""

from itertools import pairwise

from inlaid import cancellation
from inlaid.models.whisper.detection import (
    LanguageTracker,
    is_mixed,
    sounds_like_noise,
    sounds_like_speech,
)
from inlaid.models.whisper.hearing import NO_SPEECH, UNSURE, Decoding, Hearing
from inlaid.models.whisper.quiet import Activity, Samples
from inlaid.models.whisper.segments import Phrase
from inlaid.models.whisper.trunk import SAMPLE_RATE
from inlaid.results import Segment

# In samples. The model must begin its first phrase within a second, whatever it hears.
LONG_SILENCE, MARGIN, LEAST_ADVANCE = 2 * SAMPLE_RATE, SAMPLE_RATE // 5, SAMPLE_RATE
LEAST_HALVED = 8 * SAMPLE_RATE  # A window that failed is halved if it is this long.
OVERLAP = 0.1  # Of a window without speech, in case some begins at its very end.
# Seconds of syllables outside every phrase that are worth hearing again: after the last phrase,
# and between two, where the times of both may be off.
MISSED_AFTER, MISSED_BETWEEN = 0.2, 0.4
# For each second of syllables. Speech has three or more.
SPARSE_TOKENS_PER_SECOND, THIN_TOKENS_PER_SECOND = 1, 3
STOCK_PHRASE_TOKENS = 6
# A phrase may be in another language if its logprob is under this, and so far under the best one's.
ODD_LOGPROB, ODD_DISTANCE = -0.5, 0.3
LEAST_NOISE_SECONDS = 3  # A word or two do not show their language either.


class Session:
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
        hearing = self._best_hearing(sound)
        is_second_look = position + length <= self._passed_over

        if length >= LEAST_HALVED and _has_failed(hearing, seconds):
            self._passed_over = max(self._passed_over, position + length)
            return self.hear(window[: sound.quietest(length // 3, 2 * length // 3)], position)
        if _is_no_speech(hearing, seconds, is_second_look):
            used = length - round(OVERLAP * length) * has_more
            if hearing.reading.no_speech <= NO_SPEECH and seconds >= LEAST_NOISE_SECONDS:
                self._note_unclear(position, position + used)
            return used

        phrases, used = _whole_phrases(hearing, sound, has_more)
        if hearing.is_believed and (cut := _pause_in_thin_phrase(phrases, used, sound)):
            return self.hear(window[:cut], position)
        if hearing.is_believed and is_mixed(hearing.reading.chances):
            cut = _likeliest_change(phrases, used, sound)
            if cut is not None and self._languages.may_search():
                return self.hear(window[:cut], position)
        if used < length:
            self._passed_over = max(self._passed_over, position + length)
        self._write(hearing, phrases, window, sound, position, used)
        # A long silence comes next, once the last word has died away.
        resumes = sound.first_sound(min(sound.next_pause(used), used + MARGIN) + MARGIN)
        return resumes - MARGIN if resumes - used > LONG_SILENCE else used

    def _best_hearing(self, sound: Activity) -> Hearing:
        languages, seconds = self._languages, sound.speech_seconds()
        first = self._decoding.hear(sound.samples, lambda p: languages.choose(p, seconds))
        language, chances = first.reading.language, first.reading.chances
        if language is None or first.reading.logprob > UNSURE or first.is_silent:
            return first
        if (other := languages.second_choice(language, chances)) is None:
            return first
        second = self._decoding.hear(sound.samples, lambda _: other)
        is_sure = second.is_believed and second.reading.logprob > UNSURE
        return second if is_sure and not _is_sparse(second, seconds) else first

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
            if covered is not None and hearing.is_of_speech:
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
    """Whether it has too few words for that much speech. A loop has few that differ."""
    distinct = {token for phrase in hearing.phrases for token in phrase.token_ids}
    return len(distinct) < SPARSE_TOKENS_PER_SECOND * seconds


def _has_failed(hearing: Hearing, seconds: float) -> bool:
    """Whether there seems to be speech in it that the reading did not get at."""
    reading = hearing.reading
    if not (sounds_like_speech(reading.chances) if reading.chances else not hearing.is_silent):
        return False
    is_lacking = hearing.is_silent or (not hearing.is_believed and _is_sparse(hearing, seconds))
    return seconds >= MISSED_BETWEEN and (is_lacking or hearing.is_stuck)


def _is_no_speech(hearing: Hearing, seconds: float, is_second_look: bool) -> bool:
    """Sound that the model once passed over is judged more strictly: made to write something
    about it, the model says "Thank you"."""
    reading = hearing.reading
    is_noise = hearing.is_noise and seconds >= LEAST_NOISE_SECONDS
    if hearing.is_silent or (is_noise and (is_second_look or _is_sparse(hearing, seconds))):
        return True
    is_doubtful = reading.no_speech > NO_SPEECH or sounds_like_noise(reading.chances)
    is_brief = _is_sparse(hearing, max(STOCK_PHRASE_TOKENS, seconds))
    return is_second_look and is_brief and (is_doubtful or not hearing.is_believed)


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
    # A scrap of sound that the recording's own end cuts off is no word.
    missed = sound.speech_seconds(pause + MARGIN, length - MARGIN)
    has_stopped = hearing.is_believed or (hearing.is_of_speech and end >= LEAST_ADVANCE)
    if has_stopped and (is_cut or missed >= MISSED_AFTER):
        return hearing.phrases, min(end, length)
    return hearing.phrases, length


def _pause_in_thin_phrase(phrases: list[Phrase], used: int, sound: Activity) -> int | None:
    """A phrase that spans a long pause, with too few words for its sound, has left one side out."""
    for start, stated_end, token_ids, _, _ in phrases:
        end = min(stated_end or used, used)
        is_thin = len(token_ids) < THIN_TOKENS_PER_SECOND * sound.speech_seconds(start, end)
        if is_thin and (pause := sound.long_pause(start, end)):
            return pause
    return None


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
