"""The routes that take a file. It goes to disk as it arrives, so it may be larger than a body."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from inlaid.server.errors import ApiError

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
# Each field, and the beginning of each file, takes up to 1 MiB of memory.
MAX_FILES, MAX_FIELDS = 8, 32


def is_upload(scope: Scope) -> bool:
    """Whether the body goes to disk. Other bodies are held in memory, under a smaller limit."""
    media_type = Headers(scope=scope).get("content-type", "").partition(";")[0].strip().lower()
    return scope["path"] in (TRANSCRIPTIONS, TRANSLATIONS) and media_type == "multipart/form-data"


class UploadRoute(APIRoute):
    """Reads the form within our limits before FastAPI does, which then finds it already read."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def read_and_answer(request: Request) -> Response:
            try:
                await request.form(max_files=MAX_FILES, max_fields=MAX_FIELDS)
            except OSError as error:
                message = f"the server cannot store the upload ({error.strerror}); try again later"
                raise ApiError(507, message) from error
            except ValueError as error:
                raise ApiError(400, "the body is not a valid multipart form") from error
            return await answer(request)

        return read_and_answer
