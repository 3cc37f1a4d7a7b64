"""Spreads library calls that release the GIL, such as those of a resize, over several threads.

The number of threads is a context variable, so a family's processor passes nothing along.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

from inlaid import cancellation

T = TypeVar("T")

_threads = ContextVar("threads", default=1)


@contextmanager
def over(threads: int) -> Iterator[None]:
    """Lets the block's work use so many threads."""
    token = _threads.set(threads)
    try:
        yield
    finally:
        _threads.reset(token)


def threads() -> int:
    return _threads.get()


def for_each(function: Callable[[T], None], parts: Sequence[T]) -> None:
    """Run `function` on all parts, on new threads, so that no request waits for another's."""

    def run(part: T) -> None:
        cancellation.check()
        function(part)

    with ThreadPoolExecutor(threads(), "inlaid-media") as pool:
        for outcome in [pool.submit(copy_context().run, run, part) for part in parts]:
            outcome.result()
