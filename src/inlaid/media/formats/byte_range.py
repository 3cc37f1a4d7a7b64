"""The bytes of one recording or page, in a file that may hold several."""

import io
from dataclasses import dataclass

from inlaid.media.source import Reader


@dataclass(frozen=True)
class ByteRange:
    start: int
    end: int
    patches: tuple[tuple[int, bytes], ...] = ()  # bytes to read in place of those at an offset
    missing: int = 0  # bytes of sound that its header states and the file lacks
    trailer: int = 0  # bytes after `end` that are neither its own nor another recording's


class RangeReader(io.RawIOBase):
    """Reads a `ByteRange`, with its patches, as if that were the whole file."""

    def __init__(self, reader: Reader, part: ByteRange) -> None:
        self._reader, self._part = reader, part
        reader.seek(part.start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start, end = self._part.start, self._part.end
        base = (start, self._reader.tell(), end)[whence]
        return self._reader.seek(max(start, base + offset)) - start

    def read(self, size: int | None = -1) -> bytes:
        position = self._reader.tell()
        left = max(0, self._part.end - position)
        data = self._reader.read(left if size is None or size < 0 else min(size, left))
        for offset, patch in self._part.patches:
            at = offset - position
            if -len(patch) < at < len(data):
                patched = data[: max(at, 0)] + patch[max(-at, 0) :] + data[at + len(patch) :]
                data = patched[: len(data)]
        return data
