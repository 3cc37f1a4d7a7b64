"""The published Whisper, on speech that eSpeak NG makes."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import transformers

from inlaid import Audio, Engine, Video
from inlaid.media import load_audio
from inlaid.models.defaults import TRANSCRIBE_MODEL
from tests import tiny
from tests.media.makers import make_audio, video_bytes

pytestmark = pytest.mark.real_weights

RATE = 16_000
SENTENCES = ["My name is John and I live in London.", "Please open the window and close the door."]
GERMAN = "Guten Morgen, meine Damen und Herren. Heute sprechen wir über das Wetter in Deutschland."


def spoken(text, voice="en-us", rate=RATE):
    if not shutil.which("espeak-ng") and os.environ.get("CI") != "true":
        pytest.skip("needs espeak-ng")
    command = ["espeak-ng", "--stdout", "-s", "150", "-v", voice, text]
    return load_audio(Audio(subprocess.run(command, capture_output=True, check=True).stdout), rate)


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture(scope="module")
def engine():
    with Engine(TRANSCRIBE_MODEL) as engine:
        yield engine


@pytest.mark.parametrize(
    ("language", "text", "task"),
    [
        ("en", " ".join(SENTENCES), "transcribe"),
        ("de", "Guten Morgen, wie geht es dir?", "translate"),
    ],
)
def test_fp32_gives_the_references_tokens(language, text, task):
    samples = spoken(text, language)
    with Engine(TRANSCRIBE_MODEL, precision="fp32") as engine:
        heard = engine.transcribe(Audio(samples, sample_rate=RATE), translate=task == "translate")
    assert heard.language == language
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(TRANSCRIBE_MODEL)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(TRANSCRIBE_MODEL)
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    (theirs,) = model.generate(features, task=task, return_timestamps=True).tolist()
    first_time = model.generation_config.no_timestamps_token_id + 1
    ours = [token for segment in heard.segments for token in segment.token_ids]
    assert ours == [i for i in theirs if i < first_time]


def test_times_hold_across_silences_and_windows(engine):
    recording = np.random.default_rng(0).normal(0, 2e-3, 200 * RATE)
    for second, sentence in zip((29, 151), SENTENCES, strict=True):
        samples = spoken(sentence)
        recording[second * RATE :][: len(samples)] += samples
    transcript = engine.transcribe(Audio(recording, sample_rate=RATE))
    assert words(transcript.text) == words(" ".join(SENTENCES))
    assert [s.start for s in transcript.segments] == pytest.approx([29, 151], abs=0.5)


def test_another_container_gives_the_same_words(engine):
    samples = spoken(SENTENCES[1], rate=48_000)
    film = video_bytes([tiny.picture(64, 48)] * 4, 1, sound=spoken(SENTENCES[1]))
    for source in make_audio(samples, 48_000, "ogg", "libopus"), Video(film):
        assert words(engine.transcribe(source).text) == words(SENTENCES[1])


def notes(seconds):
    """Plucked chords, two a second."""
    pitches = np.random.default_rng(0).choice([220, 262, 330, 392, 440, 523], (2 * seconds, 3, 1))
    time = np.arange(RATE // 2) / RATE
    return (np.sin(2 * np.pi * pitches * time).sum(axis=1) * np.exp(-5 * time) / 10).ravel()


def joined(*parts):
    gap = np.zeros(RATE // 2)
    return Audio(np.concatenate([p for part in parts for p in (part, gap)]), sample_rate=RATE)


def test_faint_speech_after_loud_speech_is_heard(engine):
    transcript = engine.transcribe(joined(spoken(SENTENCES[0]), 0.003 * spoken(SENTENCES[1])))
    assert words(transcript.text) == words(" ".join(SENTENCES))


def test_music_settles_no_language(engine):
    transcript = engine.transcribe(joined(notes(31), spoken(GERMAN, "de")))
    assert transcript.language == "de"
    assert "damen" in words(transcript.text)


def test_a_change_of_language_is_not_translated():
    """In fp32: the model half understands this voice, so any rounding can change its guesses."""
    with Engine(TRANSCRIBE_MODEL, precision="fp32") as engine:
        transcript = engine.transcribe(joined(spoken(" ".join(SENTENCES)), spoken(GERMAN, "de")))
    assert {"london", "door", "damen", "deutschland"} <= set(words(transcript.text))
    assert {(s.end > 7, s.language) for s in transcript.segments} == {(False, "en"), (True, "de")}
