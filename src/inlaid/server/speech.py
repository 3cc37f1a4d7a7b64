"""`POST /v1/audio/speech`: the request, and the response, sent a sentence at a time."""

from collections.abc import Generator
from contextlib import aclosing, closing
from typing import Literal

from pydantic import Field
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inlaid import notices
from inlaid.core import client
from inlaid.errors import InlaidError
from inlaid.media.speech import FORMATS, Format, encoded, streamed
from inlaid.models.family import SpeechParams
from inlaid.server.errors import ApiError, as_api_error
from inlaid.server.schemas import Strict
from inlaid.server.warnings import warnings_header
from inlaid.tasks.service import Service
from inlaid.tasks.speak import SpeechJob


class SpeechRequest(Strict):
    input: str
    model: str | None = Field(None, description="By default, the first that speaks.")
    voice: str = Field("", description="A name in the server's voices folder; never a path.")
    response_format: Format = "mp3"
    seed: int | None = None
    speed: float = Field(1, description="Only 1.")
    stream_format: Literal["audio"] = "audio"


async def answer_speech(body: SpeechRequest, service: Service) -> Response:
    if body.speed != 1:
        message = "speed can only be 1; leave it out"
        raise ApiError(400, message, param="speed", code="unsupported_parameter")
    params = SpeechParams(body.input, body.voice or None, body.seed, opens_paths=False)
    with notices.collected() as warnings:
        job, form = await client.in_thread(SpeechJob, service, params), body.response_format
        if len(job) > 1:
            return _Streamed(job, form, warnings_header(warnings))
        # One sentence gains nothing from a stream, and a whole file's header states its length.
        data = await client.in_thread(encoded, job.pieces(), form)
    return Response(data, headers=warnings_header(warnings), media_type=FORMATS[form].media_type)


class _Streamed(Response):
    """Streams speech. After the first sound, an error can only break the connection."""

    def __init__(self, job: SpeechJob, form: Format, headers: dict[str, str]) -> None:
        super().__init__()
        headers |= {"content-type": FORMATS[form].media_type, "x-accel-buffering": "no"}
        self.raw_headers = Headers(headers).raw
        self._job = job
        self._form = form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False
        try:
            async with aclosing(client.each_in_thread(self._chunks())) as chunks:
                async for chunk in chunks:
                    if not begun:
                        begun = True
                        await send(
                            {
                                "type": "http.response.start",
                                "status": 200,
                                "headers": self.raw_headers,
                            }
                        )
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except InlaidError as error:
            scope["record"].status = as_api_error(error).status
            raise
        await send({"type": "http.response.body"})

    def _chunks(self) -> Generator[bytes]:
        with closing(self._job.pieces()) as pieces:
            yield from streamed(pieces, self._form)
