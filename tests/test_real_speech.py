"""The published Whisper, on speech that eSpeak NG makes."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import transformers

from inlaid import Audio, Engine, Video
from inlaid.cli.flags import TRANSCRIBE_MODEL
from inlaid.media import load_audio
from tests import tiny
from tests.media.makers import make_audio, video_bytes

pytestmark = pytest.mark.real_weights

RATE = 16_000
SENTENCES = ["My name is John and I live in London.", "Please open the window and close the door."]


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
