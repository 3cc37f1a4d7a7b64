"""What every request passes through: access, limits, the watch for a disconnect, and the log."""

import asyncio
import logging
import time
import traceback
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inlaid.results import Reply
from inlaid.server.access import Access
from inlaid.server.errors import ApiError, as_api_error
from inlaid.server.metrics import Metrics
from inlaid.server.settings import Settings

log = logging.getLogger("inlaid.server")

CLIENT_LEFT = 499
# Parsing holds the interpreter, for a time that follows the number of values more than their size.
MAX_JSON_VALUES = 500_000
METHODS = ("GET", "HEAD", "POST")


@dataclass
class Record:
    """What is logged of a request. Nothing in it is the client's own text."""

    status: int = CLIENT_LEFT
    model: str = ""
    replies: list[Reply] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0


def reported(error: Exception) -> ApiError:
    """A fault of ours is logged by its stack, since its message could quote the request."""
    if (failure := as_api_error(error)).status == 500:
        cause = error.__cause__ or error
        log.error(
            "%s in\n%s", type(cause).__name__, "".join(traceback.format_tb(cause.__traceback__))
        )
    return failure


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        self._access = Access(settings)
        self._admitted = 0
        metrics.in_flight.set_function(lambda: self._admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, record, answering = time.perf_counter(), Record(), False
        scope["record"] = record

        async def send_in_time(message: Message) -> None:
            nonlocal answering
            if message["type"] == "http.response.start":
                record.status, answering = message["status"], True
            async with asyncio.timeout(self._settings.client_seconds):
                await send(message)

        try:
            self._access.check(scope["path"], Headers(scope=scope))
            if scope["method"] != "POST":
                await self._app(scope, receive, send_in_time)
            elif not await self._serve_post(scope, receive, send_in_time):
                record.status = CLIENT_LEFT
        except TimeoutError:
            record.status = CLIENT_LEFT
        except Exception as error:
            failure = reported(error)
            if not answering:
                await failure.response()(scope, receive, send_in_time)
        finally:
            self._report(scope, record, time.perf_counter() - started)

    async def _serve_post(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """False if the client left first. Its work is then cancelled wherever it stands."""
        if self._admitted >= self._settings.max_requests:
            raise ApiError(
                429, "the server's queue is full; try again", headers={"Retry-After": "1"}
            )
        self._admitted += 1
        try:
            if (body := await self._read_body(scope, receive)) is None:
                return False
            replayed: asyncio.Queue[Message] = asyncio.Queue()
            replayed.put_nowait({"type": "http.request", "body": body})
            del body
            work = asyncio.ensure_future(self._app(scope, replayed.get, send))
            leaving = asyncio.ensure_future(receive())  # Only a disconnect can follow the body.
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                work.cancel()
                await asyncio.wait([work])
            if not work.cancelled():
                work.result()
            return not work.cancelled()
        finally:
            self._admitted -= 1

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        limit = self._settings.max_body
        too_large = ApiError(413, f"the body is over the limit of {limit:,} bytes (--max-body)")
        headers = Headers(scope=scope)
        if int(headers.get("content-length", 0)) > limit:
            raise too_large
        is_upload = headers.get("content-type", "").lower().startswith("multipart/form-data")
        chunks, size, values = [], 0, 0
        try:
            async with asyncio.timeout(self._settings.client_seconds):
                while (message := await receive())["type"] == "http.request":
                    chunks.append(chunk := message.get("body", b""))
                    size += len(chunk)
                    values += chunk.count(b",") + chunk.count(b"[") + chunk.count(b"{")
                    if size > limit:
                        raise too_large
                    if values > MAX_JSON_VALUES and not is_upload:
                        raise ApiError(
                            413, f"the body holds over {MAX_JSON_VALUES:,} commas and brackets"
                        )
                    if not message.get("more_body"):
                        return b"".join(chunks)
        except TimeoutError:
            raise ApiError(408, "the body did not arrive in time") from None
        return None

    def _report(self, scope: Scope, record: Record, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "-")
        method = scope["method"] if scope["method"] in METHODS else "-"
        self._metrics.requests.labels(route, record.status).inc()
        line = f"{method} {route} {record.status} {seconds:.3f}s"
        replies = record.replies
        line += f" model={record.model}" if record.model else ""
        if record.prompt_tokens:
            self._metrics.observe(record.model, replies, record.prompt_tokens, record.cached_tokens)
            line += f" prompt={record.prompt_tokens}"
        if replies:
            line += (
                f" cached={record.cached_tokens}"
                f" generated={sum(len(reply.token_ids) for reply in replies)}"
                f" first_token={replies[0].timings['first_token']:.3f}s"
            )
        log.info(line)
