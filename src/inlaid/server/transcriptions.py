"""`POST /v1/audio/transcriptions` and `/translations`: the form and the responses."""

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
from inlaid.server.errors import json_response
from inlaid.server.warnings import warnings_field, warnings_header
from inlaid.tasks.service import Service
from inlaid.tasks.transcribe import transcribe


class TranscriptionForm(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    file: UploadFile = Field(description="Any sound or video. Its content decides, not its name.")
    model: str | None = Field(None, description="By default, the first that transcribes.")
    language: str | None = None
    prompt: str = Field("", description="Names and spellings to expect.")
    track: int | None = Field(None, ge=1, description="Which sound track, from 1.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")
    stream: Literal["false", "False"] = "false"


async def answer_transcription(
    form: TranscriptionForm, service: Service, translate: bool
) -> Response:
    params = TranscriptionParams(form.language or None, translate, form.prompt, form.temperature)
    # The decoder reads the upload where the form's parser put it, which is on disk if it is large.
    upload = Content(shorten(form.file.filename or "file"), form.file.file)
    transcript = await client.in_thread(
        transcribe, service, Audio(upload, track=form.track), params
    )
    usage = {"type": "duration", "seconds": transcript.duration}
    extras = {"usage": usage, **warnings_field(transcript.warnings)}
    headers = warnings_header(transcript.warnings)
    match form.response_format:
        case "text":
            return PlainTextResponse(transcript.text + "\n", headers=headers)
        case "srt":
            return PlainTextResponse(transcript.to_srt(), headers=headers)
        case "vtt":
            return Response(transcript.to_vtt(), headers=headers, media_type="text/vtt")
        case "verbose_json":
            return json_response(_verbose(transcript, translate) | extras)
    return json_response({"text": transcript.text} | extras)


def _verbose(transcript: Transcript, translate: bool) -> dict[str, Any]:
    return {
        "task": "translate" if translate else "transcribe",
        "language": "english" if translate else _name_of(transcript.language),
        "duration": transcript.duration,
        "text": transcript.text,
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
