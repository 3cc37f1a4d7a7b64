"""Writes a response as server-sent events."""

import json
from collections.abc import Callable, Generator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inlaid.core import client
from inlaid.errors import InlaidError
from inlaid.server.errors import ApiError
from inlaid.server.middleware import RequestLog, report_error

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    def __init__(self, send: Send, opening: Sequence[object] = (), named: bool = False) -> None:
        """The headers and the `opening` events wait for the first write. If `named`, each event has
        its `type` in an `event:` line. Otherwise the stream ends with [DONE]."""
        self._send, self._opening, self._has_begun = send, opening, False
        self._named = named

    async def write(self, events: Sequence[Any], is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun, events = True, [*self._opening, *events]
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            )
        lines = [f"data: {json.dumps(event)}\n\n" for event in events]
        if self._named:
            lines = [f"event: {e['type']}\n{line}" for e, line in zip(events, lines, strict=True)]
        elif is_last:
            lines.append("data: [DONE]\n\n")
        body = "".join(lines).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def end(self, events: Sequence[object]) -> None:
        await self.write(events, is_last=True)

    async def fail(
        self,
        error: InlaidError,
        record: RequestLog,
        events_of: Callable[[ApiError], Sequence[object]] = lambda failure: [failure.body],
    ) -> None:
        """End the stream with the error. If nothing was sent yet, raise it, for its HTTP status."""
        if not self._has_begun:
            raise error
        failure = report_error(error)
        record.status = failure.status
        await self.end(events_of(failure))


class EventResponse(Response):
    """Streams what a blocking generator yields. An error before the first still gets its status."""

    def __init__(self, events: Generator[object]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send)
        try:
            async with aclosing(client.each_in_thread(self._events)) as events:
                async for event in events:
                    await stream.write([event])
        except InlaidError as error:
            await stream.fail(error, scope["record"])
        else:
            await stream.end([])
