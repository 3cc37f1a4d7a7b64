"""`POST /v1/audio/transcriptions` and `/translations`: the form and the responses."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from typing import Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import PlainTextResponse, Response

from inlaid import models
from inlaid.core import client
from inlaid.media import Audio
from inlaid.media.errors import shorten
from inlaid.media.source import Content
from inlaid.models.family import TranscriptionParams
from inlaid.results import Segment, Transcript, compression_ratio
from inlaid.server.errors import ApiError, json_response
from inlaid.server.events import EventResponse
from inlaid.server.warnings import warnings_field, warnings_header
from inlaid.subtitles import Limits
from inlaid.tasks.service import Service
from inlaid.tasks.transcribe import Transcription, can_time_words, transcribe


class TranscriptionForm(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    file: UploadFile = Field(description="Any sound or video. Its content decides, not its name.")
    model: str | None = Field(None, description="By default, the first that transcribes.")
    language: str | None = None
    prompt: str = Field("", description="Names and spellings to expect.")
    track: int | None = Field(None, ge=1, description="Which sound track, from 1.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    granularities: list[Literal["segment", "word"]] = Field([], alias="timestamp_granularities[]")
    stream: bool = False
    include: list[Literal["srt", "vtt"]] = Field([], alias="include[]", description="In the JSON.")
    cues: Literal["readable", "segments"] = Field("readable", description="Of srt and vtt.")
    line_width: int = Limits.line_width
    max_lines: int = Limits.max_lines
    max_seconds: float = Limits.max_seconds


async def answer_transcription(
    form: TranscriptionForm, service: Service, translate: bool
) -> Response:
    limits = asdict(Limits(form.line_width, form.max_lines, form.max_seconds))
    has_words, kind = "word" in form.granularities, form.response_format
    if has_words and kind != "verbose_json":
        message = "timestamp_granularities of word need a response_format of verbose_json"
        raise ApiError(400, message, param="timestamp_granularities[]")
    if form.stream and kind not in ("json", "text"):
        raise ApiError(400, "a stream needs a response_format of json or text", param="stream")
    has_cues = kind in ("srt", "vtt") or bool(form.include)
    limits = limits if has_cues and form.cues == "readable" else {}
    words = has_words or (bool(limits) and can_time_words(service))
    params = TranscriptionParams(
        form.language or None, translate, form.prompt, form.temperature, words
    )
    # The decoder reads the upload where the form's parser put it, which is on disk if it is large.
    upload = Audio(Content(shorten(form.file.filename or "file"), form.file.file), track=form.track)

    def summary(transcript: Transcript) -> dict[str, Any]:
        writers = {"srt": transcript.to_srt, "vtt": transcript.to_vtt}
        return _plain(transcript) | {name: writers[name](**limits) for name in form.include}

    def events(transcription: Transcription) -> Generator[dict[str, Any]]:
        with closing(transcription.heard()) as heard:
            for number, (_, text) in enumerate(heard):
                yield {"type": "transcript.text.delta", "delta": text if number else text.lstrip()}
        yield {"type": "transcript.text.done"} | summary(transcription.transcript)

    if form.stream:
        return EventResponse(events(Transcription(service, upload, params)))

    def answer() -> Response:
        transcript = transcribe(service, upload, params)
        headers = warnings_header(transcript.warnings)
        match kind:
            case "text":
                return PlainTextResponse(transcript.text + "\n", headers=headers)
            case "srt":
                return PlainTextResponse(transcript.to_srt(**limits), headers=headers)
            case "vtt":
                return Response(transcript.to_vtt(**limits), headers=headers, media_type="text/vtt")
            case "verbose_json":
                verbose = _verbose(transcript, translate) | (
                    _words(transcript) if has_words else {}
                )
                return json_response(summary(transcript) | verbose)
        return json_response(summary(transcript))

    return await client.in_thread(answer)


def _plain(transcript: Transcript) -> dict[str, Any]:
    usage = {"type": "duration", "seconds": transcript.duration}
    return {"text": transcript.text, "usage": usage, **warnings_field(transcript.warnings)}


def _words(transcript: Transcript) -> dict[str, Any]:
    words = (word for segment in transcript.segments for word in segment.words)
    return {
        "words": [
            {
                "word": word.text,
                "start": word.start,
                "end": word.end,
                "probability": word.probability,
            }
            for word in words
        ]
    }


def _verbose(transcript: Transcript, translate: bool) -> dict[str, Any]:
    return {
        "task": "translate" if translate else "transcribe",
        "language": "english" if translate else _name_of(transcript.language),
        "duration": transcript.duration,
        "segments": [_segment(*numbered) for numbered in enumerate(transcript.segments)],
    }


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    return {
        "id": number,
        "seek": round(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "language": _name_of(segment.language),
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": segment.logprob,
        "compression_ratio": compression_ratio(segment.text),
        "no_speech_prob": segment.no_speech,
    }


def _name_of(language: str | None) -> str:
    return models.LANGUAGE_NAMES.get(language or "", "")
