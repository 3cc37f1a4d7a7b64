"""Engines in one process take turns on the cores. At once, both would only run slower."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_line: deque[object] = deque()
_moved = threading.Condition()


@contextmanager
def turn() -> Iterator[None]:
    """Holds the cores. Turns are in order of arrival, since a busy engine would starve a lock."""
    _join_line()
    try:
        yield
    finally:
        _leave_line()


def give_way() -> None:
    """Interrupts a long turn, so that each engine that is waiting has its turn first."""
    _leave_line()
    _join_line()


def _join_line() -> None:
    ticket = object()
    with _moved:
        _line.append(ticket)
        _moved.wait_for(lambda: _line[0] is ticket)


def _leave_line() -> None:
    with _moved:
        _line.popleft()
        _moved.notify_all()
