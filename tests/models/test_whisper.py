import asyncio
import html
import io
import json
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers

from inlaid import AsyncEngine, Audio, Engine, InlaidError, Segment, Transcript
from inlaid.models.family import TranscriptionParams
from inlaid.models.whisper.trunk import SAMPLE_RATE
from inlaid.models.whisper.vad import sounding
from inlaid.tasks import transcribe as transcription
from tests import driving
from tests.compare import largest_gap
from tests.families import whisper as family
from tests.families.whisper import babble
from tests.media.makers import make_wav, tone

FIRST_TIME = family.NO_TIMES + 1


@pytest.fixture(scope="module")
def engine(whisper):
    with Engine(whisper.folder, device="cpu") as engine:
        yield engine


def audio(samples):
    return Audio(samples, sample_rate=SAMPLE_RATE)


@pytest.mark.parametrize(("bins", "layers", "task"), [(80, 2, "transcribe"), (128, 1, "translate")])
def test_scores_and_tokens_are_the_references(tmp_path, monkeypatch, backend, bins, layers, task):
    model, samples = family.write(tmp_path, bins, layers), babble(2.5)
    steps, step = [], transcription._Scheduled.step

    def observe(self, logits):
        steps.append((self, list(self.sequence.token_ids), torch.tensor(logits)))
        return step(self, logits)

    monkeypatch.setattr(transcription._Scheduled, "step", observe)
    with Engine(tmp_path, precision="fp32", device="cpu") as engine:
        engine.transcribe(audio(samples), translate=task == "translate")
    first = [entry for entry in steps if entry[0] is steps[0][0]]
    fed = first[-1][1][160:]  # After the sound's five pages.

    extractor = transformers.WhisperFeatureExtractor(bins, chunk_length=family.WINDOW)
    features = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    with torch.no_grad():
        (theirs,) = model(features, decoder_input_ids=torch.tensor([fed])).logits
    ours = torch.stack([logits for _, _, logits in first])
    assert (
        largest_gap(ours.log_softmax(-1), theirs[[0, *range(2, len(fed))]].log_softmax(-1)) < 2e-4
    )
    (chosen,) = model.generate(
        features, task=task, return_timestamps=True, force_unique_generate_call=True
    )
    assert len(fed) > 20
    assert fed == chosen[: len(fed)].tolist()


def test_batched_cached_and_preempted_equal_plain(whisper, engine):
    clips = [audio(babble(4 + seed, seed)) for seed in range(6)]
    plain = [engine.transcribe(clip) for clip in clips]
    assert len({transcript.text for transcript in plain}) > 1
    assert [engine.transcribe(clip) for clip in clips] == plain
    with Engine(whisper.folder, device="cpu") as other, ThreadPoolExecutor(6) as pool:
        scheduler, steps = other._core.scheduler, count()
        schedule = scheduler.schedule
        scheduler.step_tokens = 75  # Cuts through the sound's rows, and across their end.

        def rudely(encoded):
            if next(steps) % 7 == 6 and scheduler.running:
                scheduler.preempt(scheduler.running[-1])
            return schedule(encoded)

        scheduler.schedule = rudely
        assert list(pool.map(other.transcribe, clips)) == plain
        assert scheduler.preemptions
        assert driving.is_idle(other)


def test_awaiting_gives_the_same(whisper, engine):
    async def run():
        async with AsyncEngine(whisper.folder, device="cpu") as awaited:
            return await awaited.transcribe(audio(babble(2)), language="de-CH")

    assert asyncio.run(run()) == engine.transcribe(audio(babble(2)), language="German")


def dictated(engine, samples, *scripts, **params):
    """The transcript by a model that wants to write each script in turn: times and texts."""
    tokenizer, prompts, scripts = engine._service.tokenizer, [], iter(scripts)

    def run(reading):
        prompts.append(reading.prompt.token_ids[160:])
        wishes = [family.FRENCH]
        for piece in next(scripts):
            is_text = isinstance(piece, str)
            wishes += tokenizer.encode(piece) if is_text else [FIRST_TIME + round(50 * piece)]
        for wish in [*wishes, family.END]:
            logits = np.zeros(FIRST_TIME + family.ROWS + 1, np.float32)
            logits[wish] = 40
            if not reading.choose(logits):
                return

    transcriber = engine._service.config.family.transcriber
    transcript = transcriber(audio(samples), TranscriptionParams(**params), tokenizer, run)
    assert next(scripts, None) is None
    return transcript, prompts


def timed(transcript):
    return [(round(s.start, 3), round(s.end, 3), s.text) for s in transcript.segments]


def test_a_phrase_that_a_window_cuts_is_heard_again(engine):
    transcript, _ = dictated(
        engine,
        babble(6),
        [0, " One", 1, 1, " two", 2.2, 2.3, " thr"],
        [0.1, " three", 2.9],
        [0, "s.", 2],
    )
    assert timed(transcript) == [
        (0, 1, "One"),
        (1, 2.2, "two"),
        (2.3, 5.1, "three"),
        (5.2, 6, "s."),
    ]
    assert (transcript.text, transcript.language) == ("One two threes.", "fr")
    assert transcript.duration == 6


def test_a_loop_is_tried_again_and_at_last_cut(engine):
    looping = [0, " a" + "no" * 40]
    mended, _ = dictated(engine, babble(1), looping, looping, [0, " fine", 1])
    assert (mended.text, mended.segments[0].temperature) == ("fine", 0.4)
    assert dictated(engine, babble(1), *[looping] * 6)[0].text in ("ano", "anon")


def test_repeats_that_every_reading_hears_are_kept(engine):
    script = [piece for n in range(5) for piece in (n / 2, " go", (n + 1) / 2)]
    assert dictated(engine, babble(3), *[script] * 6)[0].text == "go go go go go"


def test_words_in_a_silent_stretch_are_dropped(engine):
    samples = np.r_[np.zeros(11 * SAMPLE_RATE), babble(1), np.zeros(2 * SAMPLE_RATE)]
    transcript, _ = dictated(engine, samples, [0.2, " Hi", 1.2, 2, " Thanks", 3])
    ((start, _, text),) = timed(transcript)
    assert (start, text) == (pytest.approx(11, abs=0.1), "Hi")


def test_a_prompt_is_text(engine):
    _, (prompt,) = dictated(engine, babble(1), [0, " a", 1], prompt="<|de|>")
    spelled = engine._service.tokenizer.decode(prompt)
    assert (prompt[0], spelled, prompt[-1]) == (family.PREVIOUS, " <|de|>", family.START)


def test_steady_sounds_and_clicks_are_not_speech():
    noise = np.random.default_rng(0).normal(size=30 * SAMPLE_RATE)
    clicks = np.arange(len(noise)) % 9000 == 0
    hum = tone(50, 30, SAMPLE_RATE)
    for samples in (0 * noise, 1e-4 * noise, 0.2 * noise, hum, tone(441, 30, SAMPLE_RATE), clicks):
        assert not sounding(samples.astype(np.float32)).any()
    for level, background in (1e-3, 0 * noise), (1, 0.1 * noise), (0.01, hum):
        assert sounding(level * babble(30) + background).mean() > 0.3


@pytest.mark.parametrize("samples", [[0.5], np.zeros(100 * SAMPLE_RATE)])
def test_no_sound_gives_no_words(engine, samples):
    transcript = engine.transcribe(audio(np.array(samples)))
    assert (transcript.text, transcript.language, transcript.segments) == ("", None, [])


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (b"", {}, "empty"),
        (b"no sound in here", {}, "audio"),
        ("missing.wav", {}, "missing.wav"),
        (np.zeros(9), {}, "sample_rate"),
        (audio(np.zeros(0)), {}, "empty|no samples"),
        (audio(babble(1)), {"language": "Klingon"}, "not one of Whisper's"),
        (audio(babble(1)), {"language": "ja"}, "does not know"),
        (audio(babble(1)), {"prompt": "x" * 99}, "it may have 34"),
    ],
)
def test_bad_input_is_named(engine, source, options, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.transcribe(source, **options)


def test_subtitles():
    scores = {"token_ids": [], "logprob": 0, "no_speech": 0, "temperature": 0}
    segment = Segment(start=59.9996, end=3725.25, text="a <b>\n\n& c", **scores)
    transcript = Transcript(text="", language="en", segments=[segment], duration=4000)
    assert transcript.to_srt() == "1\n00:01:00,000 --> 01:02:05,250\na <\u2060b> & c\n\n"
    assert transcript.to_vtt() == "WEBVTT\n\n00:01:00.000 --> 01:02:05.250\na &lt;b&gt; &amp; c\n\n"


@pytest.mark.parametrize(
    "text", ["<i>a</i>", r"{\an8}a", "{y:i}a", r"a\Nb", "a --> b", "<br>", "&lt;", "< b >c"]
)
def test_heard_text_stays_text_in_subtitles(text):
    scores = {"token_ids": [], "logprob": 0, "no_speech": 0, "temperature": 0}
    segments = [Segment(start=0, end=1, text=text, **scores)]
    transcript = Transcript(text=text, language="en", segments=segments, duration=1)
    assert transcript.to_srt().count("-->") == transcript.to_vtt().count("-->") == 1
    assert html.unescape(transcript.to_vtt().splitlines()[3]) == text
    with av.open(io.BytesIO(transcript.to_srt().encode()), format="srt") as container:
        (cue,) = next(container.demux()).decode()
    shown = html.unescape(cue.dialogue.decode())
    assert unicodedata.normalize("NFKC", shown).replace("\u2060", "") == text


def test_the_command_goes_on_past_a_bad_file(inlaid, whisper, engine):
    for seed, name in enumerate(("a.wav", "b.wav")):
        Path(name).write_bytes(make_wav(babble(2, seed), SAMPLE_RATE))
    expected = [engine.transcribe(name) for name in ("a.wav", "b.wav")]

    def run(*arguments):
        return inlaid("transcribe", *arguments, model=whisper.folder)

    status, out, err = run("a.wav", "photo.jpg", "b.wav", "--json")
    assert [json.loads(line)["text"] for line in out.splitlines()] == [t.text for t in expected]
    assert (status, err.count("\n"), "photo.jpg" in err) == (2, 1, True)
    assert run("a.wav") == (0, expected[0].text + "\n", "")
    assert run("a.wav", "b.wav", "--format=srt", "--out-dir=subs") == (0, "", "")
    assert (
        Path("subs/b.srt").read_bytes().decode() == engine.transcribe("b.wav", words=True).to_srt()
    )
    assert "2 transcripts would be saved" in run("a.wav", "x/a.mp3", "--out-dir=subs")[2]
