"""Writes a response as server-sent events."""

import json
from collections.abc import Sequence

from starlette.types import Send

from inlaid.errors import InlaidError
from inlaid.server.middleware import RequestLog, report_error

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    def __init__(self, send: Send, opening: Sequence[object] = ()) -> None:
        """The headers and the `opening` events wait for the first write."""
        self._send, self._opening, self._has_begun = send, opening, False

    async def write(self, events: Sequence[object], is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun, events = True, [*self._opening, *events]
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            )
        lines = [*map(json.dumps, events), *["[DONE]"] * is_last]
        body = "".join(f"data: {line}\n\n" for line in lines).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def end(self, events: Sequence[object]) -> None:
        await self.write(events, is_last=True)

    async def fail(self, error: InlaidError, record: RequestLog) -> None:
        """Raises the error if it can still have its status, and otherwise ends with it."""
        if not self._has_begun:
            raise error
        failure = report_error(error)
        record.status = failure.status
        await self.end([failure.body])
