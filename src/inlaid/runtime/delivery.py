"""Carries a request's deltas from the engine's thread to a caller that blocks or awaits.

However the caller leaves, by an exception, a cancellation or closing a stream, the request ends.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from queue import SimpleQueue

from inlaid.errors import InlaidError
from inlaid.results import Delta, Reply
from inlaid.runtime.request import Request, Sink
from inlaid.runtime.worker import Worker

Event = Delta | InlaidError


def stream(worker: Worker, request: Request, last_only: bool = False) -> Generator[Delta]:
    events: SimpleQueue[Event] = SimpleQueue()
    try:
        worker.submit(request, _filtered(events.put, last_only))
        while not (delta := _unwrap(events.get())).reply:
            yield delta
    finally:
        worker.cancel(request)
    yield delta


async def stream_async(
    worker: Worker, request: Request, last_only: bool = False
) -> AsyncGenerator[Delta]:
    events: asyncio.Queue[Event] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    sink = _filtered(lambda event: loop.call_soon_threadsafe(events.put_nowait, event), last_only)
    try:
        worker.submit(request, sink)
        while not (delta := _unwrap(await events.get())).reply:
            yield delta
    finally:
        worker.cancel(request)
    yield delta


def reply(worker: Worker, request: Request) -> Reply:
    with closing(stream(worker, request, last_only=True)) as deltas:
        whole = next(deltas).reply
    assert whole
    return whole


async def reply_async(worker: Worker, request: Request) -> Reply:
    async with aclosing(stream_async(worker, request, last_only=True)) as deltas:
        whole = (await anext(deltas)).reply
    assert whole
    return whole


def _filtered(put: Callable[[Event], object], last_only: bool) -> Sink:
    """A caller that wants only the reply is not woken for each token."""

    def sink(event: Event) -> None:
        if not last_only or isinstance(event, InlaidError) or event.reply:
            put(event)

    return sink


def _unwrap(event: Event) -> Delta:
    if isinstance(event, InlaidError):
        raise event
    return event
