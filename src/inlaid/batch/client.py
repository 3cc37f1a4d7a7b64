"""Answers lines by calling the server's application, without a socket.

So a body means here just what it means over HTTP, and gets the same checks and errors.
"""

import asyncio
import json
import secrets
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from starlette.types import Message

from inlaid import progress
from inlaid.batch.lines import BadLine, Json, Line, LoadError, Request, parse
from inlaid.errors import InlaidError, one_line
from inlaid.scheduling.scheduler import MAX_RUNNING
from inlaid.server.app import create_app
from inlaid.server.settings import Settings

IN_FLIGHT = MAX_RUNNING  # More would only hold their decoded media while they wait.


class BatchClient:
    """Loads the models, and answers lines. Calls from several threads are batched together."""

    def __init__(self, settings: Settings) -> None:
        try:
            # `answer` holds lines back, so none need be turned away.
            self._app = create_app(replace(settings, max_requests=1 << 20))
        except InlaidError as error:
            raise LoadError(str(error)) from error
        self._room = settings.max_body
        # Windows' default loop would take over the command line's wake-up socket for signals.
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(None, self._loop.run_forever, "inlaid-batch", daemon=True)
        self._thread.start()
        self._lifespan = AsyncExitStack()
        starting = self._lifespan.enter_async_context(self._app.router.lifespan_context(self._app))
        self._start(starting).result()

    def answer(self, lines: Iterable[Line]) -> Generator[tuple[int, Json]]:
        """Yield each line's number and outcome as it finishes. Lines are read as there is room."""
        running: dict[Future[Json], Line] = {}

        def finished() -> Generator[tuple[int, Json]]:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future).number, future.result()

        try:
            held = 0
            for line in lines:
                running[self._start(self._outcome(line.text))] = line
                held += len(line.text)
                while len(running) >= IN_FLIGHT or held > self._room:
                    yield from finished()
                    held = sum(len(other.text) for other in running.values())
            while running:
                yield from finished()
        finally:
            for future in running:
                future.cancel()

    def close(self) -> None:
        self._start(self._stop()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(self, coroutine: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _stop(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._lifespan.aclose()

    async def _outcome(self, text: str) -> Json:
        progress.callback.set(progress.ignore)  # Progress is counted in lines.
        try:
            request = parse(text)
        except BadLine as fault:
            return fault.outcome
        try:
            status, body = await self._post(request)
        except Exception as fault:  # Such as a body that parsed, but nests too deeply to be sent.
            message = f"could not be sent to the model ({one_line(fault)})"
            return BadLine("invalid_request", message, request.custom_id).outcome
        response = {"status_code": status, "request_id": secrets.token_hex(12), "body": body}
        error = None
        if cause := body.get("error"):
            error = {"code": cause["code"] or cause["type"], "message": cause["message"]}
        return {"custom_id": request.custom_id, "response": response, "error": error}

    async def _post(self, request: Request) -> tuple[int, Json]:
        body = json.dumps(request.body, ensure_ascii=False, separators=(",", ":"))
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body.encode(errors="backslashreplace")})
        del body
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": request.url, "headers": headers}
        await self._app(scope | {"query_string": b""}, inbox.get, send)
        return sent[0]["status"], json.loads(b"".join(part["body"] for part in sent[1:]))
