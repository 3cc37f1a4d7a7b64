"""Word times, streams, and long recordings."""

import asyncio
import json
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from inlaid import AsyncEngine, Audio, Engine
from inlaid.models import defaults
from inlaid.models.whisper import words
from inlaid.models.whisper.segments import Phrase
from inlaid.models.whisper.stretches import stretches
from inlaid.models.whisper.vad import VoiceActivity
from inlaid.tasks import transcribe as transcription
from tests import driving, tiny
from tests.families import whisper as family
from tests.families.whisper import babble
from tests.media.makers import make_wav, video_bytes

RATE = 16_000
PAUSE = np.zeros(RATE // 2, np.float32)
LONG = np.concatenate([part for seed in range(12) for part in (babble(2, seed), PAUSE)])


@pytest.fixture(scope="module")
def engine(whisper):
    with Engine(whisper.folder, device="cpu") as engine:
        yield engine


def audio(samples):
    return Audio(samples, sample_rate=RATE)


def test_the_median_and_the_warp_equal_their_definitions():
    x = np.random.default_rng(0).normal(size=(40, 9, 14))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (3, 3)], "reflect"), 7, 2
    )
    assert_array_equal(words.median_filtered(x), np.median(windows, -1))
    for costs in x:

        @cache
        def best(row, column, costs=costs):
            """The cost of the cheapest path to a cell, and where it enters each row."""
            ways = [best(row, column - 1)] if column else [] if row else [(0, (0,))]
            before = [best(row - 1, c) for c in (column - 1, column) if row and c >= 0]
            cost, entries = min(ways + [(cost, (*own, column)) for cost, own in before])
            return cost + costs[row, column], entries

        assert words.warp(costs) == list(best(8, 13)[1])


def test_the_alignment_is_the_references_cross_attention(tmp_path, monkeypatch, backend):
    model, samples, seen = family.write(tmp_path), babble(2.5), []
    tiny.write_json(tmp_path / "generation_config.json", alignment_heads=[[1, 0], [0, 2]])
    align = transcription._Runner.align

    def observe(self, prompt):
        seen.append((prompt.token_ids[160:], scores := align(self, prompt)))
        return scores

    monkeypatch.setattr(transcription._Runner, "align", observe)
    with Engine(tmp_path, precision="fp32", device="cpu") as engine:
        engine._core.scheduler.step_tokens = 13  # Its rows are gathered over several steps.
        engine.transcribe(audio(samples), words=True)
    fed, scores = seen[0]
    extractor = transformers.WhisperFeatureExtractor(80, chunk_length=family.WINDOW)
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    model.set_attn_implementation("eager")
    with torch.no_grad():
        given = model(features, decoder_input_ids=torch.tensor([fed]), output_attentions=True)
    theirs = torch.stack([given.cross_attentions[0][0, 2], given.cross_attentions[1][0, 0]], 1)
    assert fed[3] == family.NO_TIMES
    assert_allclose(torch.tensor(scores).view(len(fed), 2, -1).softmax(2), theirs, atol=2e-5)


def test_words_take_whole_characters_and_their_punctuation(engine):
    tokenizer, text = engine._service.tokenizer, ' "Grüß dich," 「你好」。'
    tokens = tokenizer.encode(text)
    starts = [320 * index for index in range(len(tokens) + 1)]
    phrase = Phrase(0, None, tokens, text, -1.0)
    (found,) = words.words_of([phrase], starts, VoiceActivity(babble(1)), tokenizer)
    assert [word.text for word in found] == [' "Grüß', ' dich,"', " 「你", "好」。"]
    assert (found[0].start, found[0].end) == (2 * 320, 8 * 320)


def test_words_change_no_text_and_a_stream_has_the_same_segments(whisper, engine):
    plain, timed = (engine.transcribe(audio(LONG), words=asked) for asked in (False, True))
    assert [s.token_ids for s in timed.segments] == [s.token_ids for s in plain.segments]
    assert (plain.duration, timed.text) == (30, plain.text)
    assert plain.segments[-1].end > 27
    for segment in timed.segments:
        assert "".join("".join(word.text for word in segment.words).split()) == "".join(
            segment.text.split()
        )
    times = [t for s in timed.segments for word in s.words for t in (word.start, word.end)]
    assert times == sorted(times)

    async def awaited():
        async with AsyncEngine(whisper.folder, device="cpu") as other:
            return [segment async for segment in other.transcribe_stream(audio(LONG), words=True)]

    assert asyncio.run(awaited()) == timed.segments
    stream = engine.transcribe_stream(audio(LONG))
    assert next(segment for segment in stream if segment.start > 6) in plain.segments
    stream.close()
    assert driving.is_idle(engine)


@pytest.mark.parametrize(
    ("samples", "count"), [(LONG, 12), (LONG[: 12 * RATE], 1), (np.tile(babble(0.5), 70), 2)]
)
def test_stretches_hold_every_sample_once_and_end_in_pauses(samples, count):
    found = list(stretches(iter(np.array_split(samples, 29)), 3 * RATE))
    assert_array_equal(np.concatenate([stretch.samples for stretch in found]), samples)
    assert all(b.position == a.position + len(a.samples) for a, b in pairwise(found))
    assert len(found) == count
    assert samples is not LONG or not any(stretch.samples[-800:].any() for stretch in found)


def test_the_commands_subtitles_and_words(inlaid, whisper, engine):
    Path("a.wav").write_bytes(make_wav(babble(4), RATE))

    def run(*flags):
        return inlaid("transcribe", "a.wav", *flags, model=whisper.folder)[1]

    timed = engine.transcribe("a.wav", words=True)
    assert run("--format=srt", "--line-width=9") == timed.to_srt(line_width=9)
    assert run("--format=vtt", "--segments") == engine.transcribe("a.wav").to_vtt()
    first = timed.segments[0].words[0]
    assert json.loads(run("--words", "--json"))["segments"][0]["words"][0]["end"] == first.end
    assert run("--words").startswith(f"{first.start:.2f}\t{first.end:.2f}\t")


def test_a_terminal_gets_each_segment_on_a_line(inlaid, whisper, engine, monkeypatch):
    Path("a.wav").write_bytes(make_wav(babble(7), RATE))
    printed = []
    monkeypatch.setattr("inlaid.cli.transcribe.print_text", printed.append)
    terminal = SimpleNamespace(stdout=SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("inlaid.cli.transcribe.sys", terminal)
    inlaid("transcribe", "a.wav", model=whisper.folder)
    assert printed[1:] == [f"{s.text}\n" for s in engine.transcribe("a.wav").segments]


def test_a_model_without_ears_is_given_a_transcript(inlaid, whisper, llama, monkeypatch):
    monkeypatch.setattr(defaults, "TRANSCRIBE_MODEL", str(whisper.folder))
    Path("a.wav").write_bytes(make_wav(babble(2), RATE))
    Path("a.mp4").write_bytes(video_bytes([tiny.picture(32, 32)] * 4, 2, sound=babble(2)))

    def asked(*arguments, **options):
        status, out, err = inlaid("ask", "What?", *arguments, "--json", "--max-tokens=1", **options)
        return json.loads(out)["prompt_tokens"] if status == 0 else None, err

    tokens, err = asked("a.wav")
    assert tokens > asked()[0] + 30
    assert "a.wav: this model cannot hear" in err
    assert "takes no audio" in asked("a.wav", "--no-transcribe")[1]
    assert asked("a.mp4")[0] > asked("a.mp4", "--no-transcribe")[0] + 25
    assert "only its speech is used" in asked("a.mp4", model=llama.folder)[1]
    assert "cannot hear" in inlaid("chat", "a.wav", "--max-tokens=1", stdin=b"What?\n")[2]
    assert inlaid("ask", "What?", "--each=a.wav", "--max-tokens=1")[1].count("takes no audio") == 0

    with monkeypatch.context() as patch:
        patch.setattr("inlaid.tasks.hearing.Ears._words", lambda *_: "x" * 2560)
        tokens, err = asked("a.mp4")
    assert tokens
    assert "only the first 10% of its speech fits" in err

    monkeypatch.setattr(defaults, "TRANSCRIBE_MODEL", "missing")
    tokens, err = asked("a.mp4")
    assert tokens
    assert "its sound is left out" in err
