"""Calls that give the worker many tasks, each of which ends in one result.

Such a call is written once, as blocking code. An event loop runs it through `in_thread`.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from inlaid.errors import InlaidError
from inlaid.runtime.worker import Task, Worker

T = TypeVar("T")

# Enough to fill the worker's steps, and few enough that another call's tasks get in between.
IN_FLIGHT = 32

# Held while media is decoded, since one large picture takes a core and up to gigabytes.
decoding = threading.BoundedSemaphore(4)


class _Caller:
    def __init__(self) -> None:
        self.has_left = False
        self.news = threading.Event()


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


def outcomes(
    worker: Worker, tasks: Iterable[Task[T] | InlaidError], in_flight: int = IN_FLIGHT
) -> Generator[T | InlaidError]:
    """Each task's result or error, in order. Tasks are drawn only as there is room for them, and
    an error in place of one is passed along. Closing the generator cancels those under way."""
    caller = _caller.get() or _Caller()
    pending: deque[tuple[Task[T] | None, Future[Any]]] = deque()

    def submit(task: Task[T] | InlaidError) -> None:
        outcome: Future[Any] = Future()
        outcome.add_done_callback(lambda _: caller.news.set())
        if isinstance(task, InlaidError):
            pending.append((None, outcome))
            outcome.set_result(task)
        else:
            pending.append((task, outcome))
            worker.submit(task, outcome.set_result)

    upcoming = iter(tasks)
    try:
        while True:
            caller.news.clear()
            if caller.has_left:
                raise InlaidError("the call was cancelled")
            if pending and pending[0][1].done():
                yield pending.popleft()[1].result()
            elif len(pending) < in_flight and (task := next(upcoming, None)) is not None:
                submit(task)
            elif pending:
                caller.news.wait()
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


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """On a thread of its own, since it mostly waits. Cancelling this cancels its tasks."""

    def once() -> Generator[T]:
        yield function(*arguments)

    async with aclosing(each_in_thread(once())) as results:
        return await anext(results)


async def each_in_thread(items: Generator[T]) -> AsyncGenerator[T]:
    """Likewise, for a call that streams. It is advanced only when an item is awaited."""
    caller, context, end = _Caller(), copy_context(), object()
    context.run(_caller.set, caller)
    thread = ThreadPoolExecutor(1, "inlaid-call")

    def advance() -> Any:
        return context.run(next, items, end)

    try:
        while (item := await asyncio.wrap_future(thread.submit(advance))) is not end:
            yield item
    finally:
        caller.has_left = True
        caller.news.set()
        thread.submit(items.close)
        thread.shutdown(wait=False)
