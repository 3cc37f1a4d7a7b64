import io

import av
import numpy as np
import openai
import pytest

from inlaid import Engine
from tests.server.running import until

SPEECH = "/v1/audio/speech"
TEXTS = {"whole": "One piece.", "streamed": "One piece.\n\nAnd another."}


@pytest.fixture(scope="module")
def expected(ming):
    with Engine(ming.folder, device="cpu") as engine:
        return {kind: engine.speak(text, seed=3).samples for kind, text in TEXTS.items()}


@pytest.fixture
def speak(client, ming):
    usual = {"model": str(ming.folder), "voice": "anna", "input": "Hi", "extra_body": {"seed": 3}}
    return lambda **changes: client.audio.speech.create(**usual | changes)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("form", ["wav", "pcm", "flac"])
def test_lossless_formats_hold_the_engines_samples(speak, expected, form, kind):
    answer = speak(input=TEXTS[kind], response_format=form)
    assert answer.response.headers["content-type"] == f"audio/{form}"
    assert ("content-length" in answer.response.headers) == (kind == "whole")
    levels = np.frombuffer(answer.content, "<i2") if form == "pcm" else None
    if levels is None:
        with av.open(io.BytesIO(answer.content)) as file:
            assert (file.format.name, file.streams.audio[0].rate) == (form, 24_000)
            levels = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    np.testing.assert_allclose(levels / 32767, expected[kind], atol=2e-5)


@pytest.mark.parametrize(("form", "container"), [(openai.omit, "mp3"), ("opus", "ogg")])
def test_lossy_formats_last_as_long(speak, expected, form, container):
    with av.open(io.BytesIO(speak(input=TEXTS["streamed"], response_format=form).content)) as file:
        assert file.format.name == container
        seconds = sum(frame.samples / frame.rate for frame in file.decode(audio=0))
    assert 0 <= seconds - len(expected["streamed"]) / 24_000 < 0.1


def test_sound_comes_before_the_end_and_a_client_may_leave(server):
    left = server.metric("inlaid_requests_total", route=SPEECH, status="499")
    connection = server.open(SPEECH, {"input": "Again.\n\n" * 10_000, "response_format": "wav"})
    with connection.getresponse() as response:
        assert response.read(4000).startswith(b"RIFF")
    connection.close()
    until(lambda: server.metric("inlaid_requests_total", route=SPEECH, status="499") > left)
    until(lambda: server.metric("inlaid_running") == 0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input": ""}, "empty"),
        ({"voice": "alloy"}, "choose from anna"),
        ({"voice": "../voices/anna"}, "there is no voice"),
        ({"response_format": "aac"}, "response_format"),
        ({"speed": 2}, "speed can only be 1"),
        ({"instructions": "Cheerfully"}, "instructions is not supported"),
        ({"stream_format": "sse"}, "stream_format"),
    ],
)
def test_bad_requests(speak, changes, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        speak(**changes)


def test_a_voice_is_never_a_path_and_only_a_talker_speaks(speak, ming, model):
    with pytest.raises(openai.BadRequestError, match="there is no voice"):
        speak(voice=str(ming.folder / "voices/anna.pt"))
    with pytest.raises(openai.BadRequestError, match="cannot speak"):
        speak(model=model)


@pytest.mark.parametrize("text", ["a\ud800", "a\ud800,\n\nso a stream."])
def test_half_a_character_is_taken_with_a_warning(server, text):
    response = server.open(SPEECH, {"input": text}).getresponse()
    assert (response.status, response.headers["Content-Type"]) == (200, "audio/mpeg")
    assert "U+FFFD" in response.headers["X-Inlaid-Warnings"]
