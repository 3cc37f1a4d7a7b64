"""Calls that give the worker many tasks, each of which ends in one result.

Such a call is written once, as blocking code. An event loop runs it through `in_thread`.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar, cast

from inlaid import cancellation
from inlaid.errors import InlaidError
from inlaid.runtime.worker import Task, Worker

T = TypeVar("T")

# Enough to fill the worker's steps, and few enough that another call's tasks get in between.
IN_FLIGHT = 32


def outcomes(
    worker: Worker, tasks: Iterable[Task[T] | InlaidError], in_flight: int = IN_FLIGHT
) -> Generator[T | InlaidError]:
    """Each task's result or error, in order. Tasks are drawn only as there is room for them, and
    an error in place of one is passed along. Closing the generator cancels those under way."""
    owner, news = object(), threading.Event()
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
            worker.submit(task, outcome.set_result)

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
                worker.cancel(unfinished)


def result(worker: Worker, task: Task[T]) -> T:
    (outcome,) = outcomes(worker, [task])
    if isinstance(outcome, InlaidError):
        raise outcome
    return outcome


async def in_thread(function: Callable[..., T], *arguments: Any, pool: Executor | None = None) -> T:
    """Run blocking code on a thread of its own, or on one of `pool`.

    Cancelling this cancels the code: its media decoding and its tasks in the engine.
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
    """Likewise, for a call that streams. It is advanced only when an item is awaited."""
    thread, end = ThreadPoolExecutor(1, "inlaid-call"), object()
    try:
        while (item := await in_thread(next, items, end, pool=thread)) is not end:
            yield cast(T, item)
    finally:
        thread.submit(items.close)
        thread.shutdown(wait=False)
