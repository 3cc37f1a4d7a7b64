"""Carries deltas from the engine's thread to a caller that blocks or awaits.

However the caller leaves, by an exception, a cancellation or closing a stream, its requests end.
"""

import asyncio
from collections import deque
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


class _Mailbox:
    """Waking an event loop takes a core from the model, so after a delivery it is left to rest."""

    def __init__(self, rest_seconds: float) -> None:
        self._rest_seconds = rest_seconds
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._rung = asyncio.Event()
        self._is_resting = False

    def put(self, event: Event) -> None:
        """On the engine's thread."""
        self._events.append(event)
        if not self._is_resting or _is_last(event[1]):
            self._loop.call_soon_threadsafe(self._rung.set)

    async def take(self) -> list[Event]:
        while not self._events or (self._is_resting and not self._rung.is_set()):
            self._rung.clear()
            await self._rung.wait()
        self._rung.clear()
        if self._rest_seconds and not self._is_resting:
            self._is_resting = True
            # Rests end on a grid, so that all streams are served in one waking.
            ticks = self._loop.time() // self._rest_seconds + 1
            self._loop.call_at(ticks * self._rest_seconds, self._end_rest)
        return [self._events.popleft() for _ in range(len(self._events))]

    def _end_rest(self) -> None:
        self._is_resting = False
        self._rung.set()


async def stream_async(
    worker: Worker, requests: Sequence[Request], last_only: bool = False, rest_seconds: float = 0
) -> AsyncGenerator[list[tuple[int, Delta]]]:
    """Each time, all the deltas that have come since the last. Those that follow a delivery are
    held for up to `rest_seconds`, unless they end an answer."""
    mailbox, owner = _Mailbox(rest_seconds), object()
    try:
        for index, request in enumerate(requests):
            request.sequence.owner = owner
            worker.submit(request, _sink(mailbox.put, index, last_only))
        unfinished = len(requests)
        while unfinished:
            deltas = [_unwrap(event) for event in await mailbox.take()]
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
        if not last_only or _is_last(event):
            put((index, event))

    return sink


def _is_last(event: Delta | InlaidError) -> bool:
    return isinstance(event, InlaidError) or event.reply is not None


def _unwrap(event: Event) -> tuple[int, Delta]:
    index, outcome = event
    if isinstance(outcome, InlaidError):
        raise outcome
    return index, outcome
