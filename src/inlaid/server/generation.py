"""Runs a request for answers, and sends its response whole or as server-sent events."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inlaid.core import client
from inlaid.core.engine_core import EngineCore
from inlaid.errors import InlaidError
from inlaid.results import Reply
from inlaid.server.errors import json_response
from inlaid.server.events import EventStream
from inlaid.server.formatters import Format, Json
from inlaid.server.middleware import RequestLog
from inlaid.server.schemas import GenerationRequest
from inlaid.tasks import generation
from inlaid.tasks.generation import Job, Request

# A stream is written to this often at most. Its first token and its last go out at once.
WRITE_SECONDS = 0.05


class GenerationResponse(Response):
    """A response that generates while it is being sent, so that a disconnect ends the work.

    Nothing goes out before the first token, so an error until then still gets its HTTP status.
    """

    def __init__(
        self, core: EngineCore, jobs: Sequence[Job], body: GenerationRequest, formatter: Format
    ) -> None:
        super().__init__()
        self._core = core
        self._requests = [Request(job, choice) for job in jobs for choice in range(body.n)]
        self._choices, self._streams = body.n, body.stream
        self._streams_usage = body.stream_options.include_usage
        self._formatter = formatter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streams:
            await self._stream(scope["record"], send)
            return
        replies = await generation.replies_async(self._core, self._requests)
        usage = self._account(scope["record"], replies)

        def render() -> Response:
            return json_response(self._formatter.response(replies, usage))

        response = await asyncio.to_thread(render) if replies[0].logprobs else render()
        await response(scope, receive, send)

    async def _stream(self, record: RequestLog, send: Send) -> None:
        formatter = self._formatter
        opening = formatter.first_chunks(len(self._requests))
        events = EventStream(send, opening, formatter.names_events)
        replies: dict[int, Reply] = {}
        batches = client.stream_async(self._core, self._requests, rest_seconds=WRITE_SECONDS)
        try:
            async with aclosing(batches):
                async for batch in batches:
                    replies |= {index: delta.reply for index, delta in batch if delta.reply}
                    await events.write([c for entry in batch for c in formatter.chunks(*entry)])
        except InlaidError as error:
            await events.fail(error, record, formatter.failure_chunks)
        else:
            usage = self._account(record, [replies[index] for index in sorted(replies)])
            await events.end([formatter.usage_chunk(usage)] if self._streams_usage else [])

    def _account(self, record: RequestLog, replies: list[Reply]) -> Json:
        """Log the token counts, and return them as `usage`. A prompt counts once for all `n`."""
        firsts = replies[:: self._choices]
        record.replies = replies
        record.prompt_tokens = sum(reply.prompt_tokens for reply in firsts)
        record.cached_tokens = sum(reply.cached_tokens for reply in firsts)
        generated = sum(len(reply.token_ids) for reply in replies)
        accepted, rejected = zip(*(r.prediction_tokens for r in self._requests), strict=True)
        return {
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": record.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(request.reasoning_tokens for request in self._requests),
                "accepted_prediction_tokens": sum(accepted),
                "rejected_prediction_tokens": sum(rejected),
            },
        }
