"""From text to sound: `Engine.speak`, its streams, and `inlaid speak`."""

import asyncio
import json
import os
import wave
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from inlaid import AsyncEngine, Engine, InlaidError
from inlaid.core import engine_core
from inlaid.models.family import SpeechParams
from inlaid.models.ming import synthesizer
from inlaid.models.ming.voices import load_voice
from inlaid.tasks.chat import prepare_completion
from inlaid.tasks.generation import Request
from tests.driving import is_idle
from tests.families.ming import FIRST_SPEECH_ID, IDS, THINKER, VOICE_CODES, files
from tests.models.test_ming_vocoder import finish

TEXT = "The first piece.\n\nAnd the second."


@pytest.fixture(scope="module")
def engine(ming):
    with Engine(ming.folder, device="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def said(engine):
    return engine.speak(TEXT, seed=3)


def joined(pieces):
    return np.concatenate([piece.samples for piece in pieces])


def test_sound_is_the_vocoders_of_the_codes_that_the_talker_draws(engine):
    speech, speaker = engine.speak("Hello.", seed=3), engine._core.speaker
    [begin] = speaker(SpeechParams("Hello."), engine._service.prompts)
    rows = np.concatenate([span.payload for span in begin().prompt.spans])
    text_ids = set(range(FIRST_SPEECH_ID)) - {IDS["<audio_eos>"]}
    drawing = {"top_k": 20, "temperature": 1, "min_tokens": 10, "seed": 3}
    reply = engine.generate(embeds=rows, logit_bias=dict.fromkeys(text_ids, -100), **drawing)
    *spoken, end = reply.token_ids
    assert end == IDS["<audio_eos>"]
    assert speech.codes == speaker.book.to_codes([i - FIRST_SPEECH_ID for i in spoken])

    sound = finish(speaker.vocoder(speech.codes, load_voice("anna"), 3))
    assert (speech.sample_rate, len(speech.samples)) == (24_000, 480 * len(speech.codes))
    np.testing.assert_allclose(speech.samples, sound, atol=1e-3)


def test_a_seed_holds_in_a_stream_and_among_other_callers(engine, said):
    pieces = list(engine.speak_stream(TEXT, seed=3))
    assert len(pieces) == 2
    assert pieces[0].codes + pieces[1].codes == said.codes
    np.testing.assert_array_equal(joined(pieces), said.samples)
    with ThreadPoolExecutor() as pool:
        same, other = pool.map(lambda seed: engine.speak(TEXT, seed=seed), [3, 4])
    np.testing.assert_array_equal(same.samples, said.samples)
    assert other.codes != said.codes


def test_awaited(ming, said):
    async def main():
        async with AsyncEngine(ming.folder, device="cpu") as engine:
            with pytest.raises(InlaidError, match="empty"):
                await anext(engine.speak_stream(""))
            pieces = [piece async for piece in engine.speak_stream(TEXT, seed=3)]
            return pieces, [await engine.speak(TEXT, seed=3)]

    for pieces in asyncio.run(main()):
        np.testing.assert_array_equal(joined(pieces), said.samples)


def test_others_decode_while_the_vocoder_runs(engine, said, monkeypatch):
    monkeypatch.setattr(engine_core, "SLICE_SECONDS", 0.001)
    rows, sampling = files.normal("rows", 5, 72), {"max_tokens": 8, "ignore_eos": True}
    expected, conclude = engine.generate(embeds=rows, **sampling), engine._core._conclude
    request, events = Request(prepare_completion(engine._service, None, (), rows, sampling)), []

    def conclude_with_company(sequence):
        def note(delta):
            events.append((delta.token_ids, sequence in engine._core._epilogues))

        engine._core._conclude = conclude
        engine._core.submit(request, note)
        conclude(sequence)

    engine._core._conclude = conclude_with_company
    np.testing.assert_array_equal(engine.speak(TEXT, seed=3).samples, said.samples)
    assert events == [([token_id], True) for token_id in expected.token_ids]


def test_closing_a_stream_cancels_the_rest(engine):
    stream = engine.speak_stream("Again.\n\n" * 1000)
    next(stream)
    stream.close()
    assert is_idle(engine)
    assert not engine._core._active
    assert not engine._core._epilogues


def test_a_talker_that_never_stops_is_cut_at_the_vocoders_limit(engine, monkeypatch):
    monkeypatch.setattr(synthesizer, "MAX_CODES", 7)
    assert len(engine.speak("Hello").codes) == 7


def test_a_vocoder_that_fails_takes_only_its_own_request(engine, said, tmp_path):
    huge = torch.full((1, VOICE_CODES, files.BINS), 3e38)
    voice = files.write_voice(tmp_path / "loud.pt", VOICE_CODES, prompt_speech_feat=huge)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(engine.speak, TEXT, seed=3)
        with pytest.raises(InlaidError, match="NaN with voice 'loud'"):
            engine.speak(TEXT, voice=voice)
    np.testing.assert_array_equal(other.result().samples, said.samples)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"text": ""}, "empty"),
        ({"text": " ... "}, "no letter or digit"),
        ({"text": b"Hi"}, "must be a string"),
        ({"text": "a" * 100_001}, "over 100,000 characters"),
        ({"voice": "alloy"}, "no voice 'alloy'.*choose from anna"),
        ({"voice": "absent.pt"}, "no such file"),
        ({"seed": "one"}, "seed"),
        ({"thinker_states": np.zeros((2, 3))}, rf"expected \[n, {THINKER}\]"),
        ({"thinker_states": np.full((2, THINKER), np.nan)}, "NaN"),
        ({"thinker_states": np.zeros((900, THINKER))}, "context holds 1,024"),
    ],
)
def test_bad_input(engine, changes, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.speak(**{"text": "Hi"} | changes)


def test_only_a_talker_speaks(llama):
    with Engine(llama.folder) as engine, pytest.raises(InlaidError, match="cannot speak"):
        engine.speak("Hi")


@pytest.mark.parametrize("suffix", ["wav", "mp3", "flac", "OPUS"])
def test_a_saved_file_holds_the_sound(said, tmp_path, suffix):
    tone = np.sin(np.arange(12_000) / 9, dtype=np.float32) / 2
    replace(said, samples=tone).save(path := tmp_path / f"tone.{suffix}")
    with av.open(path) as file:
        resample = av.AudioResampler("flt", "mono", 24_000).resample
        frames = [f for frame in [*file.decode(audio=0), None] for f in resample(frame)]
    heard = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    assert len(heard) == len(tone)
    assert np.abs(heard - tone).mean() < (1e-4 if suffix in ("wav", "flac") else 0.03)


def test_the_command_writes_a_file_or_a_pipe(inlaid, ming, said):
    flags = "--seed=3", "--device=cpu", f"--voice={ming.folder}/voices/anna.pt"
    status, out, _ = inlaid("speak", TEXT, "--json", *flags, model=ming.folder)
    duration = pytest.approx(len(said.samples) / 24_000)
    assert (status, json.loads(out)) == (0, {"file": "speech.wav", "duration": duration})
    with wave.open("speech.wav") as file:
        assert file.getparams()[:4] == (1, 2, 24_000, len(said.samples))
        levels = file.readframes(len(said.samples))
    np.testing.assert_allclose(np.frombuffer(levels, "<i2") / 32767, said.samples, atol=2e-5)

    typed = TEXT.encode("utf-16")
    status, out, _ = inlaid("speak", "-", "--out=-", *flags, stdin=typed, model=ming.folder)
    assert (status, os.fsencode(out)[:4], os.fsencode(out)[44:]) == (0, b"RIFF", levels)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("name", ["full.wav", "full.mp3", "full.opus"])
def test_a_full_disk_is_one_line(inlaid, ming, name):
    Path(name).symlink_to("/dev/full")
    status, _, err = inlaid("speak", "Hi", "--out", name, model=ming.folder)
    assert (status, err) == (2, f"inlaid: {name}: cannot be written (No space left on device)\n")


def test_the_command_keeps_a_recording_that_was_there(inlaid, ming):
    Path("speech.wav").write_text("an interview")
    status, _, err = inlaid("speak", "Hi", "--skip-existing", model=ming.folder)
    assert (status, err) == (0, "inlaid: skipped speech.wav: is already there\n")
    status, _, err = inlaid("speak", "Hi", model=ming.folder)
    assert (status, "kept as speech.wav.bak" in err) == (0, True)
    assert Path("speech.wav.bak").read_text() == "an interview"
    assert Path("speech.wav").read_bytes().startswith(b"RIFF")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        (["Hi", "--out=old.aac"], "cannot write this format"),
        (["Hi", "--out=-", "--json"], "leave out --json"),
        (["Hi", "--out=old.wav", "--voice=photo.jpg"], "no voice 'photo.jpg'"),
        (["Hi", "--out=old.wav", "--voice=./photo.jpg"], "as a voice"),
    ],
)
def test_the_command_refuses_in_one_line_and_keeps_the_old_file(inlaid, ming, arguments, cause):
    Path("old.wav").write_text("old")
    status, out, err = inlaid("speak", *arguments, model=ming.folder)
    assert (status, out, err.count("\n"), Path("old.wav").read_text()) == (2, "", 1, "old")
    assert cause in err


def test_with_no_voice_it_says_how_to_get_one_before_any_download(inlaid, monkeypatch, tmp_path):
    monkeypatch.setenv("INLAID_VOICES", str(tmp_path))
    monkeypatch.delattr("inlaid.weights.checkpoint.HubRepository")
    status, _, err = inlaid("speak", "Hi", model="inclusionAI/Ming-Lite-Omni-1.5")
    assert status == 2
    assert f'curl -fL --create-dirs -o "{tmp_path}/eng_v2.pt" https://' in err
