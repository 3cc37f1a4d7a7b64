"""Long-form transcription: turns windows of sound into segments, and skips no speech.

Whisper often stops at a pause, at music or at a change of language, and passes over what follows.
So a window accounts only for the sound that its phrases cover, and the rest is decoded again.
"""

from dataclasses import replace
from itertools import pairwise, takewhile

from inlaid import cancellation
from inlaid.models.family import Heard
from inlaid.models.whisper.language_id import (
    LanguageTracker,
    is_mixed,
    sounds_like_noise,
    sounds_like_speech,
)
from inlaid.models.whisper.segments import Phrase
from inlaid.models.whisper.trunk import SAMPLE_RATE
from inlaid.models.whisper.vad import Samples, VoiceActivity
from inlaid.models.whisper.window import NO_SPEECH, UNSURE, Hypothesis, WindowDecoder
from inlaid.models.whisper.words import TimedWord
from inlaid.results import Segment, Word

# In samples. Long silences are skipped, since a first phrase must begin within a second.
LONG_SILENCE, MARGIN, LEAST_ADVANCE = 2 * SAMPLE_RATE, SAMPLE_RATE // 5, SAMPLE_RATE
LEAST_HALVED = 8 * SAMPLE_RATE  # A window that failed is halved if it is this long.
OVERLAP = 0.1  # This share of a window without speech is decoded again, in case a word begins.
# Seconds of syllables outside every phrase that are worth decoding again: after the last phrase,
# and between two, where the times of both may be off.
MISSED_AFTER, MISSED_BETWEEN = 0.2, 0.4
# Tokens for each second of syllables. Ordinary speech has three or more.
SPARSE_TOKENS_PER_SECOND, THIN_TOKENS_PER_SECOND = 1, 3
STOCK_PHRASE_TOKENS = 6
# A phrase may be in another language if its logprob is under this, and this far under the best.
ODD_LOGPROB, ODD_DISTANCE = -0.5, 0.3
LEAST_NOISE_SECONDS = 3  # Less is not judged to be noise: a word or two show no language either.


class LongFormTranscript:
    """Gathers a transcript. Positions are in samples: `position` in the recording, and all others
    in the window."""

    def __init__(self, decoder: WindowDecoder, languages: LanguageTracker) -> None:
        self.heard: list[Heard] = []
        self.unclear: list[tuple[int, int]] = []  # What may be speech, but was left out.
        self._decoder, self._languages = decoder, languages
        self._passed_over = 0  # Before here, the model has once chosen to write nothing.

    def transcribe(self, window: Samples, position: int, has_more: bool = False) -> int:
        """Adds segments for the window's beginning, and returns how many samples they account for.

        `has_more` says that sound follows the window, so its last word may be cut off.
        """
        cancellation.check()
        length = len(window)
        if not window.any():
            return length - MARGIN * has_more
        sound = VoiceActivity(window)
        if (silence := sound.first_sound()) > LONG_SILENCE:
            return silence - MARGIN
        if silence == length:
            return length
        seconds = sound.speech_seconds()
        hypothesis = self._best_hypothesis(sound)
        is_second_look = position + length <= self._passed_over

        if length >= LEAST_HALVED and _has_failed(hypothesis, seconds):
            self._passed_over = max(self._passed_over, position + length)
            return self.transcribe(window[: sound.quietest(length // 3, 2 * length // 3)], position)
        if _is_no_speech(hypothesis, seconds, is_second_look):
            used = length - round(OVERLAP * length) * has_more
            if hypothesis.decoded.no_speech <= NO_SPEECH and seconds >= LEAST_NOISE_SECONDS:
                self.unclear.append((position, position + used))
            return used

        phrases, used = _whole_phrases(hypothesis, sound, has_more)
        if hypothesis.is_confident and (cut := _pause_in_thin_phrase(phrases, used, sound)):
            return self.transcribe(window[:cut], position)
        if hypothesis.is_confident and is_mixed(hypothesis.decoded.language_probs):
            cut = _likeliest_change(phrases, used, sound)
            if cut is not None and self._languages.may_search():
                return self.transcribe(window[:cut], position)
        if used < length:
            self._passed_over = max(self._passed_over, position + length)
        self._write(hypothesis, phrases, window, sound, position, used)
        # A long silence comes next, once the last word has died away.
        resumes = sound.first_sound(min(sound.next_pause(used), used + MARGIN) + MARGIN)
        return resumes - MARGIN if resumes - used > LONG_SILENCE else used

    def _best_hypothesis(self, sound: VoiceActivity) -> Hypothesis:
        languages, seconds = self._languages, sound.speech_seconds()
        first = self._decoder.decode(sound.samples, lambda p: languages.choose(p, seconds))
        language, probs = first.decoded.language, first.decoded.language_probs
        if language is None or first.decoded.logprob > UNSURE or first.is_silent:
            return first
        if (other := languages.second_choice(language, probs)) is None:
            return first
        second = self._decoder.decode(sound.samples, lambda _: other)
        is_sure = second.is_confident and second.decoded.logprob > UNSURE
        return second if is_sure and not _is_sparse(second, seconds) else first

    def _write(
        self,
        hypothesis: Hypothesis,
        phrases: list[Phrase],
        window: Samples,
        sound: VoiceActivity,
        position: int,
        used: int,
    ) -> None:
        """Adds the phrases as segments, and between them any speech that the model skipped."""
        decoded, covered, rewritten = hypothesis.decoded, None, 0
        language = decoded.language or "en"
        timed = self._decoder.time_words(hypothesis, sound) if self._decoder.times_words else []
        for index, phrase in enumerate(phrases):
            if index < rewritten:
                continue
            start, end = phrase.start, min(phrase.end or used, used)
            if covered is not None and hypothesis.is_of_speech:
                skipped = sound.speech_seconds(sound.next_pause(covered), start - MARGIN)
                if skipped >= MISSED_BETWEEN:
                    self._passed_over = max(self._passed_over, position + start)
                    self._transcribe_stretch(window[covered:start], position + covered)
            covered = end
            begins = sound.first_sound(max(0, start - MARGIN))
            if start >= end or not phrase.text.strip() or begins >= min(end + MARGIN, len(window)):
                continue
            seconds = sound.speech_seconds(start, end)
            if foreign := self._foreign_run(phrases[index:], hypothesis, sound, used):
                count, stop = len(self.heard), min(foreign[-1].end or used, used)
                self._transcribe_stretch(window[start:stop], position + start)
                if len(self.heard) > count:
                    covered, rewritten = stop, index + len(foreign)
                    continue
            if begins - start > 3 * MARGIN:  # The model counts a silence in with what follows it.
                start = begins - MARGIN
            self._languages.record(
                language, decoded.language_probs, seconds, hypothesis.is_confident
            )
            segment = Segment(
                start=(position + start) / SAMPLE_RATE,
                end=(position + end) / SAMPLE_RATE,
                text=phrase.text.strip(),
                token_ids=phrase.token_ids,
                logprob=decoded.logprob,
                no_speech=float(decoded.no_speech),
                temperature=decoded.temperature,
                language=language,
            )
            if timed:
                segment = self._with_words(segment, timed[index], position)
            self.heard.append(Heard(segment, phrase.text))

    def _with_words(self, segment: Segment, timed: list[TimedWord], position: int) -> Segment:
        """The segment spans its words, which are timed more closely than it was."""
        earliest = self.heard[-1].segment.end if self.heard else 0
        words = [
            Word(
                start=max(earliest, (position + word.start) / SAMPLE_RATE),
                end=max(earliest, (position + word.end) / SAMPLE_RATE),
                text=word.text.strip(),
                probability=word.probability,
            )
            for word in timed
        ]
        return replace(segment, start=words[0].start, end=words[-1].end, words=words)

    def _transcribe_stretch(self, stretch: Samples, position: int) -> None:
        done = 0
        while done < len(stretch):
            done += self.transcribe(stretch[done:], position + done)

    def _foreign_run(
        self, phrases: list[Phrase], hypothesis: Hypothesis, sound: VoiceActivity, used: int
    ) -> list[Phrase]:
        """The first of `phrases`, as far as they are in another language than their window.

        The model translates such phrases with a low logprob, so only doubtful ones have their
        language detected. Neighbours are tried together first, since longer sound is surer.
        """
        language = hypothesis.decoded.language
        if not (language and hypothesis.is_confident):
            return []
        best = max(other.logprob for other in hypothesis.phrases if other.text)
        bound = min(ODD_LOGPROB, best - ODD_DISTANCE)
        doubtful = list(takewhile(lambda phrase: phrase.logprob < bound, phrases))
        for run in [doubtful, doubtful[:1]][: len(doubtful)]:
            start, end = run[0].start, min(run[-1].end or used, used)
            seconds = sound.speech_seconds(start, end)
            if seconds >= 1 and end - start < len(sound.samples) and self._languages.may_search():
                probs = self._decoder.detect_language(sound.samples[start:end])
                if self._languages.change_from(language, probs, seconds):
                    return run
        return []


def _is_sparse(hypothesis: Hypothesis, seconds: float) -> bool:
    """Whether there are too few distinct tokens for `seconds` of speech, as in a loop."""
    distinct = {token for phrase in hypothesis.phrases for token in phrase.token_ids}
    return len(distinct) < SPARSE_TOKENS_PER_SECOND * seconds


def _has_failed(hypothesis: Hypothesis, seconds: float) -> bool:
    """Whether the window seems to hold speech that the hypothesis lacks."""
    decoded = hypothesis.decoded
    if not (
        sounds_like_speech(decoded.language_probs)
        if decoded.language_probs
        else not hypothesis.is_silent
    ):
        return False
    is_lacking = hypothesis.is_silent or (
        not hypothesis.is_confident and _is_sparse(hypothesis, seconds)
    )
    return seconds >= MISSED_BETWEEN and (is_lacking or hypothesis.is_stuck)


def _is_no_speech(hypothesis: Hypothesis, seconds: float, is_second_look: bool) -> bool:
    """Whether the window holds no speech. Sound that the model once passed over is judged more
    strictly, because when forced to write something, the model makes up "Thank you"."""
    decoded = hypothesis.decoded
    is_noise = hypothesis.is_noise and seconds >= LEAST_NOISE_SECONDS
    if hypothesis.is_silent or (is_noise and (is_second_look or _is_sparse(hypothesis, seconds))):
        return True
    is_doubtful = decoded.no_speech > NO_SPEECH or sounds_like_noise(decoded.language_probs)
    is_brief = _is_sparse(hypothesis, max(STOCK_PHRASE_TOKENS, seconds))
    return is_second_look and is_brief and (is_doubtful or not hypothesis.is_confident)


def _whole_phrases(
    hypothesis: Hypothesis, sound: VoiceActivity, has_more: bool
) -> tuple[list[Phrase], int]:
    """The phrases that the window did not cut off, and how many samples they account for."""
    length = len(sound.samples)
    *whole, last = hypothesis.phrases
    if last.end is None:
        if whole and (end := whole[-1].end or 0) >= LEAST_ADVANCE:
            return whole, min(end, length)
        if last.text.strip() or not whole:
            return hypothesis.phrases, length
    end = max(last.end or whole[-1].end or 0, MARGIN)
    pause = sound.next_pause(end)
    is_cut = has_more and end < length - MARGIN and sound.speech_seconds(length - MARGIN) > 0
    # A scrap of sound that the recording's own end cuts off is no word.
    missed = sound.speech_seconds(pause + MARGIN, length - MARGIN)
    has_stopped = hypothesis.is_confident or (hypothesis.is_of_speech and end >= LEAST_ADVANCE)
    if has_stopped and (is_cut or missed >= MISSED_AFTER):
        return hypothesis.phrases, min(end, length)
    return hypothesis.phrases, length


def _pause_in_thin_phrase(phrases: list[Phrase], used: int, sound: VoiceActivity) -> int | None:
    """A long pause in a phrase with too few words for its sound, which has left one side out."""
    for start, stated_end, token_ids, *_ in phrases:
        end = min(stated_end or used, used)
        is_thin = len(token_ids) < THIN_TOKENS_PER_SECOND * sound.speech_seconds(start, end)
        if is_thin and (pause := sound.long_pause(start, end)):
            return pause
    return None


def _likeliest_change(phrases: list[Phrase], used: int, sound: VoiceActivity) -> int | None:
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
