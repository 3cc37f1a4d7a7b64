"""The standard streams, which may be closed, on a full disk, or a pipe that nobody reads."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class StdoutError(Exception):
    """Results cannot be delivered. It is no `InlaidError`, since a command goes on after those."""

    @property
    def is_broken_pipe(self) -> bool:
        code = errno.EINVAL if sys.platform == "win32" else errno.EPIPE
        return getattr(self.__cause__, "errno", None) in (errno.EPIPE, code)


def reserve_closed_streams() -> None:
    """Put the null device where a stream was closed, or the next file opened would take its place.

    Stdout is opened for reading, so that writing to it still fails.
    """
    streams = (
        ("stdin", os.O_RDONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    )
    for name, access, mode in streams:
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, access)  # The lowest that is free.
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace"))


def use_utf8() -> None:
    """On Windows, make redirected streams UTF-8. The code page would lose most scripts."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in sys.stdin, sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """A failed write to stdout raises `StdoutError`, and one to stderr is dropped.

    Nothing is buffered, so nothing is left to fail when Python exits.
    """
    with (
        redirect_stdout(_guarded(sys.stdout, is_essential=True)),
        redirect_stderr(_guarded(sys.stderr, is_essential=False)),
    ):
        yield


def _guarded(stream: TextIO, is_essential: bool) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    guard: Any = _Guard(stream, is_essential)
    return io.TextIOWrapper(guard, stream.encoding, stream.errors, write_through=True)


class _Guard(io.BufferedIOBase):
    """Writes through to a standard stream, and handles its failures."""

    def __init__(self, stream: TextIO, is_essential: bool) -> None:
        self._file, self._is_essential = stream.buffer, is_essential

    def write(self, data: Any) -> int:
        try:
            left = memoryview(data)
            while left:  # Under `python -u` the file is raw, and may take only a part.
                left = left[self._file.write(left) :]
            self._file.flush()
        except OSError as error:
            self._discard_output()
            if self._is_essential:
                raise StdoutError(f"stdout: cannot be written ({error.strerror})") from error
        return len(data)

    def _discard_output(self) -> None:
        """Send the rest to the null device, or the file's buffer would fail again at exit."""
        with suppress(OSError), open(os.devnull, "wb") as sink:  # noqa: PTH123
            os.dup2(sink.fileno(), self.fileno())

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def isatty(self) -> bool:
        return self._file.isatty()

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)
