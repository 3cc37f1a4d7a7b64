"""Works on several items of one call at once, each on a thread that may wait for the engine."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import Context
from typing import TypeVar

from inlaid import cancellation

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 64


def mapped(
    function: Callable[[T], R], items: Iterable[T], at_once: Callable[[], int], ordered: bool = True
) -> Generator[R]:
    """`function` of each item. An item is drawn only when fewer than `at_once()` are under way or
    waiting to be yielded. Closing the generator cancels those.

    The threads see none of the caller's context, which may be another one at each `next`.
    """
    left, pending = threading.Event(), list[Future[R]]()

    def run(item: T) -> R:
        with cancellation.stopped_by(left):
            return function(item)

    upcoming = iter(items)
    with ThreadPoolExecutor(MAX_THREADS, "inlaid-call") as threads:
        try:
            while True:
                cancellation.check()
                awaited = pending[:1] if ordered else pending
                if done := next((future for future in awaited if future.done()), None):
                    pending.remove(done)
                    yield done.result()
                elif len(pending) < at_once() and (item := next(upcoming, None)) is not None:
                    pending.append(threads.submit(Context().run, run, item))
                elif pending:
                    wait(awaited, cancellation.POLL_SECONDS, FIRST_COMPLETED)
                else:
                    return
        finally:
            left.set()
