"""The caller's side of a task: submit it to the engine's core, and wait for its events.

However a caller leaves, by an exception, a cancellation or closing a stream, its tasks end.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar, cast

from inlaid import cancellation
from inlaid.core.engine_core import EngineCore, Task
from inlaid.errors import InlaidError

T = TypeVar("T")

# Enough tasks to fill the core's steps, and few enough that another call's tasks get in between.
IN_FLIGHT = 32


class _Message(NamedTuple):
    task: int  # The task's index in its call.
    event: Any  # Or the error that ends the task.
    is_last: bool

    def unwrap(self) -> Any:
        if isinstance(self.event, InlaidError):
            raise self.event
        return self.event


def _submit(
    core: EngineCore, task: Task[T], index: int, put: Callable[[_Message], None], last_only: bool
) -> None:
    """With `last_only`, the caller is not woken for each token."""

    def sink(event: T | InlaidError) -> None:
        is_last = isinstance(event, InlaidError) or task.finished
        if is_last or not last_only:
            put(_Message(index, event, is_last))

    core.submit(task, sink)


def stream(core: EngineCore, task: Task[T], last_only: bool = False) -> Generator[T]:
    """Blocks for each event of one task."""
    messages: SimpleQueue[_Message] = SimpleQueue()
    try:
        _submit(core, task, 0, messages.put, last_only)
        while not (message := messages.get()).is_last:
            yield message.unwrap()
    finally:
        core.cancel(task)
    yield message.unwrap()


def outcomes(
    core: EngineCore,
    tasks: Iterable[Task[T] | InlaidError],
    in_flight: int = IN_FLIGHT,
    owner: object = None,
) -> Generator[T | InlaidError]:
    """Blocks for the result or error of each task, in order. Tasks are drawn only as there is room
    for them, and an error in place of a task is passed along. Calls that give the same `owner`
    share the engine as one."""
    owner, news = owner or object(), threading.Event()
    pending: deque[tuple[Task[T] | None, Future[Any]]] = deque()

    def submit(task: Task[T] | InlaidError) -> None:
        outcome: Future[Any] = Future()
        outcome.add_done_callback(lambda _: news.set())
        if isinstance(task, InlaidError):
            pending.append((None, outcome))
            outcome.set_result(task)
        else:
            pending.append((task, outcome))
            task.sequence.owner = owner
            core.submit(task, outcome.set_result)

    upcoming = iter(tasks)
    try:
        while True:
            news.clear()
            cancellation.check()
            if pending and pending[0][1].done():
                yield pending.popleft()[1].result()
            elif len(pending) < in_flight and (task := next(upcoming, None)) is not None:
                submit(task)
            elif pending:
                news.wait(cancellation.POLL_SECONDS)
            else:
                return
    finally:
        for unfinished, _ in pending:
            if unfinished is not None:
                core.cancel(unfinished)


def result(core: EngineCore, task: Task[T], owner: object = None) -> T:
    """Blocks for a task that has a single event."""
    (outcome,) = outcomes(core, [task], owner=owner)
    if isinstance(outcome, InlaidError):
        raise outcome
    return outcome


async def stream_async(
    core: EngineCore, tasks: Sequence[Task[T]], last_only: bool = False, rest_seconds: float = 0
) -> AsyncGenerator[list[tuple[int, T]]]:
    """Yields the events that have come since the last yield, each with the index of its task.

    Events that follow a delivery are held for up to `rest_seconds`, unless they end a task.
    """
    mailbox, owner = _Mailbox(rest_seconds), object()
    try:
        for index, task in enumerate(tasks):
            task.sequence.owner = owner
            _submit(core, task, index, mailbox.put, last_only)
        unfinished = len(tasks)
        while unfinished:
            messages = await mailbox.take()
            unfinished -= sum(message.is_last for message in messages)
            yield [(message.task, message.unwrap()) for message in messages]
    finally:
        for task in tasks:
            core.cancel(task)


class _Mailbox:
    """Passes messages to an event loop. Waking the loop takes a core from the model, so after
    each delivery the loop is left to rest."""

    def __init__(self, rest_seconds: float) -> None:
        self._rest_seconds = rest_seconds
        self._loop = asyncio.get_running_loop()
        self._messages: deque[_Message] = deque()
        self._rung = asyncio.Event()
        self._is_resting = False

    def put(self, message: _Message) -> None:
        """Called on the engine's thread."""
        self._messages.append(message)
        if not self._is_resting or message.is_last:
            self._loop.call_soon_threadsafe(self._rung.set)

    async def take(self) -> list[_Message]:
        while not self._messages or (self._is_resting and not self._rung.is_set()):
            self._rung.clear()
            await self._rung.wait()
        self._rung.clear()
        if self._rest_seconds and not self._is_resting:
            self._is_resting = True
            # Rests end on a grid, so that all streams are served in one waking.
            ticks = self._loop.time() // self._rest_seconds + 1
            self._loop.call_at(ticks * self._rest_seconds, self._end_rest)
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def _end_rest(self) -> None:
        self._is_resting = False
        self._rung.set()


async def in_thread(function: Callable[..., T], *arguments: Any, pool: Executor | None = None) -> T:
    """Awaits blocking code, which runs on a thread of its own or on one of `pool`.

    Cancelling the await cancels the code: its media decoding and its tasks in the engine.
    """
    left, thread = threading.Event(), pool or ThreadPoolExecutor(1, "inlaid-call")

    def run() -> T:
        with cancellation.stopped_by(left):
            return function(*arguments)

    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, run))
    finally:
        left.set()
        if thread is not pool:
            thread.shutdown(wait=False)


async def each_in_thread(items: Generator[T]) -> AsyncGenerator[T]:
    """Awaits each item of a blocking generator, which advances only when an item is wanted."""
    thread, end = ThreadPoolExecutor(1, "inlaid-call"), object()
    try:
        while (item := await in_thread(next, items, end, pool=thread)) is not end:
            yield cast(T, item)
    finally:
        thread.submit(items.close)
        thread.shutdown(wait=False)
