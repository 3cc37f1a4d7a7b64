"""Cancels blocking work, such as media decoding, that runs on a caller's thread.

Whoever starts the work wraps it in `stopped_by`. Every loop that can run long calls `check`, and
a system call that can block for long goes through `call_blocking`.
"""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from threading import Event, Thread
from typing import TypeVar

from inlaid.errors import InlaidError

T = TypeVar("T")

# A waiting thread checks this often whether it was cancelled.
POLL_SECONDS = 0.1

_signals: ContextVar[tuple[tuple[Event, str], ...]] = ContextVar("cancellation", default=())


class Cancelled(InlaidError):
    """The caller left, or the engine was closed. The input is not at fault."""


@contextmanager
def stopped_by(signal: Event, message: str = "the call was cancelled") -> Iterator[None]:
    """Cancel the block once `signal` is set. The signals of enclosing blocks still count."""
    token = _signals.set((*_signals.get(), (signal, message)))
    try:
        yield
    finally:
        _signals.reset(token)


def is_requested() -> bool:
    """Whether the call in progress has been cancelled."""
    return any(signal.is_set() for signal, _ in _signals.get())


def check() -> None:
    """Raise `Cancelled` if the call in progress has been cancelled."""
    for signal, message in _signals.get():
        if signal.is_set():
            raise Cancelled(message)


def call_blocking(
    function: Callable[[], T], timeout: float = math.inf, watch: Callable[[], None] = lambda: None
) -> T:
    """Run blocking I/O on another thread, so that the wait for it can be cancelled.

    On `Cancelled` or `TimeoutError` the function is still running. The caller should unblock it,
    for example by shutting its socket. `watch` is called now and then, and may raise too.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    deadline = time.monotonic() + timeout
    Thread(target=copy_context().run, args=[run], name="inlaid-io", daemon=True).start()
    while not outcome.done():
        check()
        watch()
        if time.monotonic() >= deadline:
            raise TimeoutError
        wait([outcome], POLL_SECONDS)
    return outcome.result()
