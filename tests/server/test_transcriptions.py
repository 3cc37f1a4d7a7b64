import asyncio
import io
import json

import numpy as np
import openai
import pytest
from fastapi import UploadFile

from inlaid import Engine
from inlaid.server.transcriptions import TranscriptionForm, answer_transcription
from tests.families.whisper import babble
from tests.media.makers import make_wav

SOUND = make_wav(babble(4), 16_000)


@pytest.fixture(scope="module")
def engine(whisper):
    with Engine(whisper.folder, device="cpu") as engine:
        yield engine


@pytest.fixture
def upload(whisper):
    return {"model": str(whisper.folder), "file": ("misnamed.txt", SOUND)}


def test_every_format(client, upload, engine):
    def create(form, **options):
        return client.audio.transcriptions.create(
            **upload, response_format=form, language="de", prompt="the", **options
        )

    expected = engine.transcribe(SOUND, language="de", prompt="the")
    assert create("json").text == expected.text
    assert create("text") == expected.text + "\n"
    timed = engine.transcribe(SOUND, language="de", prompt="the", words=True)
    assert (create("srt"), create("vtt")) == (timed.to_srt(), timed.to_vtt())
    assert create("srt", extra_body={"line_width": 9}) == timed.to_srt(line_width=9)
    assert create("srt", extra_body={"cues": "segments"}) == expected.to_srt()
    words = create("verbose_json", timestamp_granularities=["word"]).words
    assert [(w.word, w.end) for w in words] == [
        (w.text, w.end) for s in timed.segments for w in s.words
    ]
    *deltas, done = create("json", stream=True)
    assert len(deltas) == len(expected.segments)
    assert "".join(event.delta for event in deltas).rstrip() == done.text == expected.text
    verbose = create("verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.model_dump())
    assert {s.language for s in verbose.segments} == {"german"}
    assert "warnings" not in verbose.model_dump()
    assert (verbose.language, verbose.duration) == ("german", 4)
    assert [(s.start, s.end, s.tokens) for s in verbose.segments] == [
        (s.start, s.end, s.token_ids) for s in expected.segments
    ]


def test_translation(client, upload, engine):
    translated = client.audio.translations.create(**upload).text
    assert translated == engine.transcribe(SOUND, translate=True).text
    assert translated != engine.transcribe(SOUND).text


def test_warnings_come_with_every_format(client, upload):
    cut = upload | {"file": ("é \u202e.wav", SOUND[:-999])}
    create = client.audio.transcriptions.with_raw_response.create
    (line,) = json.loads(create(**cut).text)["warnings"]
    assert line.startswith("é \\u202e.wav: is truncated")
    assert json.loads(create(**cut, response_format="verbose_json").text)["warnings"] == [line]
    for form in "text", "srt", "vtt":
        assert json.loads(create(**cut, response_format=form).headers["x-inlaid-warnings"]) == [
            line
        ]


def test_an_upload_is_decoded_where_it_lies(engine):
    reads = []

    class Spooled(io.BytesIO):
        def read(self, size=-1):
            reads.append(len(data := super().read(size)))
            return data

    data = make_wav(np.zeros(10**6), 16_000)
    form = TranscriptionForm(file=UploadFile(Spooled(data)))
    response = asyncio.run(answer_transcription(form, engine._service, translate=False))
    assert json.loads(response.body)["usage"]["seconds"] == 62.5
    assert max(reads) < len(data) / 10


def test_sound_is_not_held_to_the_limit_on_json(client, upload):
    commas = make_wav(np.full(300_000, 0x2C2C, np.int16), 16_000)
    assert client.audio.transcriptions.create(**upload | {"file": commas}).text == ""


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"file": b""}, "empty"),
        ({"file": b"/etc/hostname"}, "audio"),
        ({"language": "xx"}, "not one of Whisper's"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"extra_body": {"track": 2}}, "no sound track 2"),
        ({"extra_body": {"track": 0}}, "track: Input should be greater"),
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"include": ["logprobs"]}, "should be 'srt' or 'vtt'"),
        ({"response_format": "doc"}, "response_format"),
    ],
)
def test_bad_requests(client, upload, changes, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.audio.transcriptions.create(**upload | changes)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (b'{"file": "a.wav"}', "application/json"),
        (b"file=a.wav", "application/x-www-form-urlencoded"),
        (b"junk", "multipart/form-data"),
        (b"--x\r\njunk", "multipart/form-data; boundary=x"),
    ],
)
def test_a_body_without_a_file(server, body, kind):
    response = server.call("/v1/audio/transcriptions", body, {"Content-Type": kind})
    assert response.status == 400
    assert response.json["error"]["message"]
