"""Records the progress of each request that has an `X-Client-Request-Id`, for the page to poll."""

from collections.abc import MutableMapping
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inlaid import progress

REQUEST_ID = "X-Client-Request-Id"

Reports = MutableMapping[str, dict[str, Any]]


class ProgressMiddleware:
    """Keeps each such request's latest report in `reports`, for as long as it is under way."""

    def __init__(self, app: ASGIApp, reports: Reports) -> None:
        self._app = app
        self._reports = reports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        if not (key := headers.get(REQUEST_ID)) or key in self._reports:
            return await self._app(scope, receive, send)
        latest = self._reports[key] = {}
        received, length = 0, int(headers.get("content-length", 0))

        def report(task: str, done: int, total: int) -> None:
            latest.update(task=task, done=done, total=total)

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if message.get("more_body"):
                report("Sending", received, length)
            else:
                report("Preparing", 0, 0)
            return message

        token = progress.callback.set(report)
        try:
            await self._app(scope, counting, send)
        finally:
            progress.callback.reset(token)
            del self._reports[key]
