"""Lets work on a caller's thread learn that nobody waits for it any more.

Whoever starts the work wraps it in `stopped_by`. Every loop that can run long calls `check`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event

from inlaid.errors import InlaidError

# A thread that waits for something else looks up this often to see whether it was cancelled.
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
    return any(signal.is_set() for signal, _ in _signals.get())


def check() -> None:
    """Raise `Cancelled` if the work in hand has been cancelled."""
    for signal, message in _signals.get():
        if signal.is_set():
            raise Cancelled(message)
