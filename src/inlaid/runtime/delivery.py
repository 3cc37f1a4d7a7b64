"""Carries deltas from the engine's thread to a caller that blocks or awaits.

However the caller leaves, by an exception, a cancellation or closing a stream, its requests end.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing, closing
from queue import SimpleQueue

from inlaid.errors import InlaidError
from inlaid.results import Delta, Reply
from inlaid.runtime.request import Job, Request
from inlaid.runtime.worker import Sink, Worker

Event = tuple[int, Delta | InlaidError]  # With the index of its request.


def stream(worker: Worker, job: Job, last_only: bool = False) -> Generator[Delta]:
    events: SimpleQueue[Event] = SimpleQueue()
    request = Request(job)
    try:
        worker.submit(request, _sink(events.put, 0, last_only))
        while not (delta := _unwrap(events.get())[1]).reply:
            yield delta
    finally:
        worker.cancel(request)
    yield delta


def reply(worker: Worker, job: Job) -> Reply:
    with closing(stream(worker, job, last_only=True)) as deltas:
        whole = next(deltas).reply
    assert whole
    return whole


async def stream_async(
    worker: Worker, requests: Sequence[Request], last_only: bool = False
) -> AsyncGenerator[list[tuple[int, Delta]]]:
    """Each time, all the deltas that have come since the last."""
    events: asyncio.Queue[Event] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def put(event: Event) -> None:
        loop.call_soon_threadsafe(events.put_nowait, event)

    try:
        for index, request in enumerate(requests):
            worker.submit(request, _sink(put, index, last_only))
        unfinished = len(requests)
        while unfinished:
            deltas = [_unwrap(await events.get())]
            deltas += [_unwrap(events.get_nowait()) for _ in range(events.qsize())]
            unfinished -= sum(delta.reply is not None for _, delta in deltas)
            yield deltas
    finally:
        for request in requests:
            worker.cancel(request)


async def replies_async(worker: Worker, requests: Sequence[Request]) -> list[Reply]:
    async with aclosing(stream_async(worker, requests, last_only=True)) as batches:
        replies = {i: delta.reply async for batch in batches for i, delta in batch if delta.reply}
    return [replies[index] for index in range(len(requests))]


def _sink(put: Callable[[Event], None], index: int, last_only: bool) -> Sink:
    """A caller that wants only the reply is not woken for each token."""

    def sink(event: Delta | InlaidError) -> None:
        if not last_only or isinstance(event, InlaidError) or event.reply:
            put((index, event))

    return sink


def _unwrap(event: Event) -> tuple[int, Delta]:
    index, outcome = event
    if isinstance(outcome, InlaidError):
        raise outcome
    return index, outcome
