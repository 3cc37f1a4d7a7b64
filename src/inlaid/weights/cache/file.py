"""The file of one cache entry: records of arrays, which are read by mapping it.

    data     the arrays, each on a cache line, then zeros to a whole number of blocks
    index    JSON: the entry's key, the records, and a checksum for each block
    footer   the index's length and checksum, the format's version, and MAGIC

The checksums are XXH3, which keeps up with memory.
"""

import json
import mmap
import struct
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import prod
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from inlaid import cancellation, progress
from inlaid.ops.memory import CACHE_LINE_WORDS, HUGE_PAGE
from inlaid.weights.coded import Array

MAGIC, VERSION = b"inlaid-w", 1
FOOTER = struct.Struct("<QQQ8s")
# Linux keeps a file on huge pages only where it was written in whole ones.
BLOCK = HUGE_PAGE
BLOCKS_PER_TASK = 16


class Record(NamedTuple):
    label: str
    arrays: Sequence[Array]


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._records: list[tuple[str, list[tuple[str, tuple[int, ...], int]]]] = []
        self._checksums: list[int] = []
        self._partial = bytearray()  # The start of the next block.

    def add(self, record: Record) -> None:
        places = []
        for array in record.arrays:
            offset = len(self._checksums) * BLOCK + len(self._partial)
            places.append((array.dtype.name, array.shape, offset))
            self._write(array.reshape(-1).view(np.uint8).data)
            self._pad(4 * CACHE_LINE_WORDS)
        self._records.append((record.label, places))

    def finish(self, key: Any) -> None:
        self._pad(BLOCK)
        index = json.dumps({"key": key, "records": self._records, "checksums": self._checksums})
        encoded = index.encode()
        self._file.write(encoded + FOOTER.pack(len(encoded), checksum(encoded), VERSION, MAGIC))
        self._file.truncate()

    def _pad(self, multiple: int) -> None:
        self._write(memoryview(bytes(-len(self._partial) % multiple)))

    def _write(self, data: memoryview) -> None:
        while data:
            room = BLOCK - len(self._partial)
            piece, data = data[:room], data[room:]
            if len(piece) < BLOCK:
                self._partial += piece
                if len(self._partial) < BLOCK:
                    return
                piece, self._partial = memoryview(self._partial), bytearray()
            self._checksums.append(checksum(piece))
            self._file.write(piece)


class MappedFile:
    """Raises ValueError if the file is damaged or has another format."""

    def __init__(self, file: BinaryIO) -> None:
        # Pages are shared with other processes, and a write would go to a copy.
        region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with suppress(OSError):  # What has to come from the disk is then read in huge pages.
                region.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(region, np.uint8)
        end = len(region) - FOOTER.size
        if end < 0:
            raise ValueError("the footer is missing")
        length, expected, *kind = FOOTER.unpack(region[end:])
        if kind != [VERSION, MAGIC] or length > end or (end - length) % BLOCK:
            raise ValueError("the footer is not of this format")
        if checksum(encoded := region[end - length : end]) != expected:
            raise ValueError("the index is damaged")
        self._index = json.loads(encoded)
        if len(self._index["checksums"]) * BLOCK != end - length:
            raise ValueError("the data has another length")
        self.key = self._index["key"]

    def check(self, threads: int, report: progress.Callback) -> None:
        """Reads all of the data, so that the first request finds it in memory."""
        expected = self._index["checksums"]

        def is_intact(first: int) -> bool:
            blocks = enumerate(expected[first : first + BLOCKS_PER_TASK], first)
            return all(checksum(self._bytes[i * BLOCK :][:BLOCK].data) == x for i, x in blocks)

        firsts, pool = range(0, len(expected), BLOCKS_PER_TASK), ThreadPoolExecutor(threads)
        try:
            for done, intact in enumerate(pool.map(is_intact, firsts)):
                if not intact:
                    raise ValueError("the data is damaged")
                cancellation.check()
                report("Loading", done, len(firsts))
        finally:
            pool.shutdown(cancel_futures=True)

    def records(self) -> Iterator[Record]:
        for label, places in self._index["records"]:
            yield Record(label, [self._array(*place) for place in places])

    def _array(self, dtype: str, shape: list[int], offset: int) -> Array:
        end = offset + prod(shape) * np.dtype(dtype).itemsize
        return self._bytes[offset:end].view(dtype).reshape(shape)
