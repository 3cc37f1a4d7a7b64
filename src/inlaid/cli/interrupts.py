"""Ctrl-C and SIGTERM end a command within a second, without a traceback.

The signal raises an exception, so that the command closes what it opened. If that takes
too long, or the main thread is held up in native code, a watchdog thread ends the process.
"""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import NoReturn

GRACE_SECONDS = 0.5

_grace_seconds = GRACE_SECONDS
_received: int | None = None
_cleanups: list[Callable[[], object]] = []


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Handle both signals. Code that installs its own handler, as the server does, takes over."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # As in a shell's background job.
                stack.enter_context(_handled_by(number, _interrupt))
        reader, writer = socket.socketpair()  # Windows takes no pipe for this.
        stack.enter_context(writer).setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        threading.Thread(target=_watch, args=[reader], name="inlaid-signals", daemon=True).start()
        try:
            yield
        finally:
            if _received:
                _end(_received)
            # The last exit hook to be registered runs first, and spares the others a traceback.
            atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)


@contextmanager
def surviving_ctrl_c() -> Iterator[None]:
    """Make Ctrl-C a plain `KeyboardInterrupt`, which the block may catch."""
    is_ours = signal.getsignal(signal.SIGINT) is _interrupt
    with _handled_by(signal.SIGINT, signal.default_int_handler) if is_ours else ExitStack():
        yield


@contextmanager
def grace(seconds: float) -> Iterator[None]:
    """Give the block longer to close what it opened. A second signal still ends it at once."""
    global _grace_seconds
    _grace_seconds = seconds
    try:
        yield
    finally:
        _grace_seconds = GRACE_SECONDS


@contextmanager
def cleaning_up(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` after the block, even if a signal ends the process in the middle of it.

    It must be quick, and safe to call twice and from another thread.
    """
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        cleanup()
        _cleanups.remove(cleanup)


@contextmanager
def _handled_by(number: int, handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _interrupt(number: int, frame: FrameType | None) -> None:
    global _received
    # An exception inside an extension's import can abort the process, or become an ImportError.
    if _received or _is_importing(frame):
        _end(number)
    _received = number
    sys.unraisablehook = lambda _: None  # If it lands in a finalizer, the watchdog takes over.
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        frame = frame.f_back
    return frame is not None


def _watch(reader: socket.socket) -> None:
    """The watchdog. Python sends it each signal's number at once, whatever the main thread does."""
    with reader, suppress(ConnectionError):
        while byte := reader.recv(1):
            if signal.getsignal(byte[0]) is _interrupt:
                time.sleep(_grace_seconds)
                _end(byte[0])


def _end(number: int) -> NoReturn:
    """Exit with a shell's status for the signal, and wait for no other thread."""
    for cleanup in reversed(_cleanups.copy()):
        with suppress(Exception):
            cleanup()
    if number == signal.SIGTERM and threading.current_thread() is threading.main_thread():
        signal.signal(number, signal.SIG_DFL)  # A service manager takes this for a clean stop.
        signal.raise_signal(number)
    os._exit(128 + number)
