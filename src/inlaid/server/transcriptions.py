"""`POST /v1/audio/transcriptions` and `/translations`: their form, and their answers."""

from typing import Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import PlainTextResponse, Response

from inlaid.models.family import Listening
from inlaid.models.whisper.languages import NAMES
from inlaid.results import Segment, Transcript, compression_ratio
from inlaid.runtime import calls
from inlaid.runtime.service import Service
from inlaid.runtime.transcription import transcribe
from inlaid.server.errors import json_response


class TranscriptionForm(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    file: UploadFile = Field(description="Any sound or video. Its content decides, not its name.")
    model: str | None = Field(None, description="By default, the first that transcribes.")
    language: str | None = None
    prompt: str = Field("", description="Names and spellings to expect.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")
    stream: Literal["false", "False"] = "false"


async def answer_transcription(
    form: TranscriptionForm, service: Service, translate: bool
) -> Response:
    asked = Listening(form.language or None, translate, form.prompt, form.temperature)
    transcript = await calls.in_thread(transcribe, service, await form.file.read(), asked)
    usage = {"type": "duration", "seconds": transcript.duration}
    match form.response_format:
        case "text":
            return PlainTextResponse(transcript.text + "\n")
        case "srt":
            return PlainTextResponse(transcript.to_srt())
        case "vtt":
            return Response(transcript.to_vtt(), media_type="text/vtt")
        case "verbose_json":
            return json_response(_verbose(transcript, translate) | {"usage": usage})
    return json_response({"text": transcript.text, "usage": usage})


def _verbose(transcript: Transcript, translate: bool) -> dict[str, Any]:
    return {
        "task": "translate" if translate else "transcribe",
        "language": "english" if translate else NAMES.get(transcript.language or "", ""),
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
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": segment.logprob,
        "compression_ratio": compression_ratio(segment.text),
        "no_speech_prob": segment.no_speech,
    }
