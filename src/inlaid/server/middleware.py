"""The middleware around every request: access, limits, disconnects, the log and metrics."""

import asyncio
import logging
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inlaid.results import Reply
from inlaid.server.access import Access
from inlaid.server.errors import ApiError, as_api_error
from inlaid.server.metrics import Metrics
from inlaid.server.settings import Settings
from inlaid.server.uploads import is_upload

log = logging.getLogger("inlaid.server")

CLIENT_LEFT = 499
# Parsing holds the GIL, for a time that follows the number of values more than their size.
MAX_JSON_VALUES = 500_000
# In bytes a second: an upload's deadline moves by a second for each so many that arrive.
SLOWEST_UPLOAD = 50_000
METHODS = ("DELETE", "GET", "HEAD", "POST")
# The page calls these several times a second, so only their failures are logged.
PAGE_ROUTES = "/page/"


@dataclass
class RequestLog:
    """The facts that are logged of a request. None is the client's own text."""

    status: int = CLIENT_LEFT
    model: str = ""
    replies: list[Reply] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0


def report_error(error: Exception) -> ApiError:
    """Convert an error for the client, and log it if it is the server's fault.

    Only its stack is logged, since its message could quote the request.
    """
    if (failure := as_api_error(error)).status == 500:
        cause = error.__cause__ or error
        log.error(
            "%s in\n%s", type(cause).__name__, "".join(traceback.format_tb(cause.__traceback__))
        )
    return failure


class RequestMiddleware:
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
        started, record = time.perf_counter(), RequestLog()
        answering = answered = False
        scope["record"] = record
        scope["held"] = held = ExitStack()  # What the request keeps until it has been answered.

        async def send_in_time(message: Message) -> None:
            nonlocal answering, answered
            if message["type"] == "http.response.start":
                record.status, answering = message["status"], True
            async with asyncio.timeout(self._settings.client_seconds):
                await send(message)
            answered = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            self._access.check(scope["path"], Headers(scope=scope))
            if scope["method"] != "POST":
                await self._app(scope, receive, send_in_time)
            elif not await self._serve_post(scope, receive, send_in_time) and not answered:
                record.status = CLIENT_LEFT
        except TimeoutError:
            record.status = CLIENT_LEFT
        except Exception as error:
            failure = report_error(error)
            if not answering:
                await failure.response()(scope, receive, send_in_time)
        finally:
            held.close()
            self._report(scope, record, time.perf_counter() - started)

    async def _serve_post(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Admit and run a POST. If the client leaves first, cancel its work and return False."""
        if self._admitted >= self._settings.max_requests:
            raise ApiError(
                429, "the server's queue is full; try again", headers={"Retry-After": "1"}
            )
        self._admitted += 1
        try:
            body: asyncio.Queue[Message] = asyncio.Queue(maxsize=1)
            client = asyncio.ensure_future(self._relay(scope, receive, body))
            work = asyncio.ensure_future(self._app(scope, body.get, send))
            try:
                await asyncio.wait([work, client], return_when=asyncio.FIRST_COMPLETED)
            finally:
                client.cancel()
                work.cancel()
                await asyncio.wait([work, client])
            for task in (client, work):
                if not task.cancelled():
                    task.result()
            return not work.cancelled()
        finally:
            self._admitted -= 1

    async def _relay(self, scope: Scope, receive: Receive, body: asyncio.Queue[Message]) -> None:
        """Pass the body on as it arrives, within its limits. Returns when the client leaves."""
        settings, uploading = self._settings, is_upload(scope)
        limit = settings.max_upload if uploading else settings.max_body
        flag = "--max-upload" if uploading else "--max-body"
        too_large = ApiError(
            413, f"the body is over the limit of {limit:,} bytes; send less, or raise {flag}"
        )
        if int(Headers(scope=scope).get("content-length", 0)) > limit:
            raise too_large
        size, values, now = 0, 0, asyncio.get_running_loop().time
        deadline = now() + settings.client_seconds
        while True:
            try:
                async with asyncio.timeout_at(min(deadline, now() + settings.client_seconds)):
                    message = await receive()
            except TimeoutError:
                raise ApiError(408, "the body did not arrive in time; send it again") from None
            if message["type"] != "http.request":
                return
            chunk = message.get("body", b"")
            if (size := size + len(chunk)) > limit:
                raise too_large
            if uploading:
                deadline += len(chunk) / SLOWEST_UPLOAD
            elif (values := values + sum(map(chunk.count, b",[{"))) > MAX_JSON_VALUES:
                raise ApiError(
                    413, f"the body holds over {MAX_JSON_VALUES:,} commas and brackets; split it up"
                )
            await body.put(message)
            if not message.get("more_body"):
                break
        del message, chunk
        await receive()  # Only a disconnect can follow the body.

    def _report(self, scope: Scope, record: RequestLog, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "-")
        if route.startswith(PAGE_ROUTES) and record.status == 200:
            return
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
