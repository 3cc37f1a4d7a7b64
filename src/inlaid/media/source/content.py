"""The bytes of an input, and the file-like view of them that a decoder reads."""

import io
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Self, cast

from inlaid import cancellation
from inlaid.errors import InputError
from inlaid.media import limits
from inlaid.media.errors import as_input_errors, input_error
from inlaid.media.source.locks import lock_for

CHUNK_BYTES = 1 << 20
_SPOOL_MEMORY_BYTES = 32 << 20


class Content:
    """An input's name and bytes, never empty. Threads can read it at any offset. Owns its file."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.close = weakref.finalize(self, file.close)
        self.size = file.seek(0, io.SEEK_END)
        self._file = file
        self._lock = lock_for(file)
        if not self.size:
            self.close()
            raise input_error(name, "is empty", "check that it was written or sent in full")

    @classmethod
    def spool(cls, name: str, chunks: Iterable[bytes]) -> Self:
        """Copy a stream that can be read only once: to memory if it is small, or else to disk."""
        file = SpooledTemporaryFile(_SPOOL_MEMORY_BYTES)  # noqa: SIM115 (the Content closes it)
        try:
            for chunk in chunks:
                cancellation.check()
                limits.check_stream_size(name, file.tell() + len(chunk))
                file.write(chunk)
        except BaseException:
            file.close()
            raise
        return cls(name, file)

    def read_at(self, offset: int, count: int) -> bytes:
        if offset >= self.size:
            return b""
        with self._lock:
            self._file.seek(offset)
            return self._file.read(min(count, self.size - offset))

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        for offset in range(start, self.size, CHUNK_BYTES):
            cancellation.check()
            yield self.read_at(offset, CHUNK_BYTES)


class Reader(io.RawIOBase):
    """A file-like view of a Content for one pass of a decoder, with a time limit.

    A reader has no file name, so nothing can guess a format from that. Once time is up or the call
    is cancelled, it reads as ended, which stops a decoder even in the middle of a call into C.
    """

    def __init__(self, content: Content) -> None:
        self.content = content
        self._position = 0
        self._deadline = time.monotonic() + limits.DECODE_SECONDS

    @property
    def file(self) -> IO[bytes]:
        """This reader, typed as the binary file that parsers and Pillow take."""
        return cast(IO[bytes], self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self.content.size)[whence] + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        if time.monotonic() >= self._deadline or cancellation.is_requested():
            return b""
        count = self.content.size if size is None or size < 0 else size
        data = self.content.read_at(self._position, count)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def check_time(self) -> None:
        """Raise if the call was cancelled, or has decoded for too long."""
        cancellation.check()
        if time.monotonic() >= self._deadline:
            cause = f"decoding took longer than the limit of {limits.DECODE_SECONDS:g} s"
            raise input_error(self.content.name, cause, "shorten it or scale it down")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock around a `yield`: the consumer's time is not decoding time."""
        start = time.monotonic()
        yield
        self._deadline += time.monotonic() - start

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Turn a failure in the block into `Cancelled`, the time limit's error or an InputError."""
        try:
            with as_input_errors(self.content.name):
                yield
        except InputError:
            self.check_time()
            raise
        self.check_time()
