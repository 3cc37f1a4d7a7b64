"""The transcriber, around a stand-in that has Whisper's known habits and hears tones as words."""

import threading
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pytest

from inlaid import Audio, Engine, cancellation
from inlaid.models.family import TranscriptionParams
from inlaid.models.whisper import transcriber
from tests.families import whisper as family
from tests.media.makers import tone

RATE, ROW = 16_000, 320
FIRST_TIME = family.NO_TIMES + 1
LANGUAGES = {"en": family.ENGLISH, "de": family.GERMAN, "fr": family.FRENCH}
WORDS = {"one": "en", "two": "en", "three": "en", "eins": "de", "zwei": "de", "trois": "fr"}
PITCHES = {word: 500 * number for number, word in enumerate(WORDS, 1)}


class Word(NamedTuple):
    text: str
    start: float
    end: float


def recording(seconds, *words):
    """From (word, start) or (word, start, gain). A word is two seconds of syllables."""
    samples = np.zeros(seconds * RATE)
    for word, start, *gain in words:
        spoken = tone(PITCHES[word], 2, RATE) * (np.arange(2 * RATE) % 8000 < 5600)
        samples[round(start * RATE) :][: 2 * RATE] += np.prod(gain) * spoken
    return samples


def words_in(samples):
    """Those of a second or more, and within 40 dB of the loudest sound."""
    spectra = abs(np.fft.rfft(samples[: len(samples) // ROW * ROW].reshape(-1, ROW)))
    is_tone = (spectra.max(1) > 0.01 * spectra.max()) & (spectra.max(1) > 20 * spectra.mean(1))
    by_bin = {hertz // 50: word for word, hertz in PITCHES.items()}
    for text, run in groupby(
        np.flatnonzero(is_tone), lambda row: by_bin.get(spectra[row].argmax())
    ):
        if text and len(rows := list(run)) > 35:
            yield Word(text, rows[0] / 50, (rows[-1] + 1) / 50)


class StandIn:
    """`habit` picks the words that it writes. One in the wrong language comes out translated."""

    def __init__(self, engine, habit=list, chances=None):
        self.tokenizer = engine._service.tokenizer
        self.habit, self.chances, self.passes = habit, chances, 0
        self.transcriber = transcriber.WhisperTranscriber.__new__(transcriber.WhisperTranscriber)
        tiny = engine._service.config.family.transcriber
        vars(self.transcriber).update(
            vars(tiny), _config=replace(tiny._config, cross_tokens=1500, context=2000)
        )

    def transcribe(self, samples, **params):
        audio = Audio(samples, sample_rate=RATE)
        return self.transcriber(audio, TranscriptionParams(**params), self.tokenizer, self.run)

    def run(self, reading):
        self.passes += 1
        words = list(words_in(reading.prompt.spans[0].payload))
        spoken = [WORDS[word.text] for word in words]
        chances = self.chances(spoken) if self.chances else {c: spoken.count(c) for c in spoken}
        logits = np.full(FIRST_TIME + 1501, -40, np.float32)
        logits[[LANGUAGES[code] for code in chances]] = np.log(list(chances.values()))
        logits[family.NO_TIMES - 1] = -40 if words else 0
        if not (chosen := reading.choose(logits)):
            return
        wishes = []
        for number, word in enumerate(self.habit(words)):
            is_own = LANGUAGES[WORDS[word.text]] == chosen[0]
            start = word.start if number or word.start <= 1 else 0
            text = self.tokenizer.encode(f" {word.text if is_own else 'translated'}")
            wishes += [(FIRST_TIME + round(50 * start), 1), *((t, is_own or 0.5) for t in text)]
            wishes.append((FIRST_TIME + round(50 * word.end), 1))
        mumble = [(FIRST_TIME, 1), *((token, 0.02) for token in self.tokenizer.encode(" um"))]
        for wish, chance in [*(wishes or [*mumble, (FIRST_TIME + 50, 1)]), (family.END, 1)]:
            logits = np.full(FIRST_TIME + 1501, -40, np.float32)
            logits[family.END - 100 : family.END] = np.log((1 - chance) / 100 + 1e-12)
            logits[wish] = np.log(chance)
            if not reading.choose(logits):
                return


@pytest.fixture(scope="module")
def engine(whisper):
    with Engine(whisper.folder, device="cpu") as engine:
        yield engine


def stops_at_a_pause(words):
    pauses = (n for n in range(1, len(words)) if words[n].start - words[n - 1].end > 1)
    return words[: next(pauses, None)]


def skips_the_second(words):
    return words[:1] + words[2:]


def stretches_the_first(words):
    return [words[0]._replace(end=words[-1].end)] if words else []


def stops_at_another_language(words):
    return list(next(groupby(words, lambda word: WORDS[word.text]))[1]) if words else []


@pytest.mark.parametrize(
    ("habit", "seconds", "starts"),
    [
        (stops_at_a_pause, 20, (0, 2.2, 12)),
        (stops_at_a_pause, 25, (0, 9, 21)),
        (stops_at_a_pause, 40, (0, 20, 35)),
        (skips_the_second, 12, (0, 4, 8)),
        (stretches_the_first, 14, (0, 5, 10)),
        (list, 35, (0, 26, 29.4)),  # The window ends in the first syllable.
    ],
)
def test_speech_that_a_reading_passes_over_is_heard(engine, habit, seconds, starts):
    samples = recording(seconds, *zip(("one", "two", "three"), starts, strict=True))
    transcript = StandIn(engine, habit).transcribe(samples)
    assert transcript.text == "one two three"
    assert [s.start for s in transcript.segments] == pytest.approx(starts, abs=0.3)


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, seconds * RATE)


@pytest.mark.parametrize(
    "samples",
    [
        recording(9, ("one", 0), ("two", 3, 0.002), ("three", 6)),
        recording(9, ("one", 0, 0.002), ("two", 3, 0.002), ("three", 6, 0.002))
        + np.pad(hiss(1, 0.4)[:3200], (round(2.3 * RATE), round(6.5 * RATE))),
    ],
    ids=["louder speech", "a bang"],
)
def test_faint_speech_is_heard_beside(engine, samples):
    assert StandIn(engine).transcribe(samples).text == "one two three"


def test_speech_is_heard_in_a_short_lull_of_loud_noise(engine):
    samples = np.r_[hiss(14, 0.2), recording(3, ("one", 0.3, 0.05))[:40_000], hiss(14, 0.2)]
    assert StandIn(engine).transcribe(samples).text == "one"


def test_speech_in_a_window_that_is_taken_for_silence_is_heard(engine):
    model = StandIn(engine, lambda words: [word for word in words if words[0].start < 12])
    beats = hiss(30, 0.1) * (np.arange(30 * RATE) % 8000 < 4000)
    beats[20 * RATE : 22 * RATE] = recording(2, ("one", 0))
    assert model.transcribe(beats).text == "one"


def test_a_short_silence_is_not_part_of_the_first_segment(engine):
    (segment,) = StandIn(engine).transcribe(recording(5, ("one", 1.8))).segments
    assert segment.start == pytest.approx(1.8, abs=0.3)


@pytest.mark.parametrize("habit", [list, stops_at_another_language])
@pytest.mark.parametrize(
    "words",
    [
        [("one", 0), ("two", 3), ("eins", 40)],
        [("eins", 0), ("one", 2.5), ("two", 5)],
        [("one", 0), ("trois", 2.5), ("two", 5), ("zwei", 7.5), ("three", 10)],
    ],
)
def test_a_change_of_language_is_followed(engine, habit, words):
    transcript = StandIn(engine, habit).transcribe(recording(45, *words))
    assert transcript.text.split() == [word for word, _ in words]
    assert [s.language for s in transcript.segments] == [WORDS[word] for word, _ in words]
    assert transcript.language == "en"


def test_one_phrase_that_the_window_does_not_show_is_tested_alone(engine):
    model = StandIn(engine, chances=lambda spoken: {max(spoken, key=spoken.count): 1})
    samples = recording(8, ("one", 0), ("zwei", 2.5), ("three", 5))
    assert model.transcribe(samples).text == "one zwei three"


def test_a_given_language_is_kept(engine):
    model = StandIn(engine)
    transcript = model.transcribe(recording(5, ("one", 0), ("zwei", 2.5)), language="de")
    assert (transcript.text, model.passes) == ("translated zwei", 1)
    assert {s.language for s in transcript.segments} == {transcript.language} == {"de"}


def speech(seconds):
    starts = np.arange(0, seconds - 2, 2.5)
    return recording(seconds, *zip(["one", "two", "three"] * 99, starts, strict=False))


def test_ordinary_speech_takes_one_pass_a_window(engine):
    model = StandIn(engine)
    assert (len(model.transcribe(speech(90)).segments), model.passes) == (36, 3)


def test_doubt_about_the_language_changes_nothing_and_costs_little(engine):
    def chances(spoken):
        return {"en": 1} if model.passes == 1 else {"en": 0.3, "de": 0.7}

    model = StandIn(engine, chances=chances)
    transcript = model.transcribe(speech(240))
    assert transcript.text.split() == ["one", "two", "three"] * 32
    (sure := StandIn(engine)).transcribe(speech(240))
    assert sure.passes == 9  # Cuts at pauses leave a little of each of eight windows over.
    assert model.passes <= sure.passes + 2 * 3


@pytest.mark.parametrize(
    "samples",
    [np.zeros(90 * RATE), hiss(90, 0.01), tone(50, 90, RATE)],
    ids=["none", "hiss", "hum"],
)
def test_silence_is_cancelled_between_windows(engine, monkeypatch, samples):
    left, advances, advance = threading.Event(), [], transcriber._Recording._report

    def leave(self, count):
        advances.append(count)
        left.set()
        advance(self, count)

    monkeypatch.setattr(transcriber._Recording, "_report", leave)
    with cancellation.stopped_by(left), pytest.raises(cancellation.Cancelled):
        StandIn(engine).transcribe(samples)
    assert len(advances) == 1
