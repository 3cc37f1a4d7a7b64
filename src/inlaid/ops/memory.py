"""Memory for the native kernels."""

import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
CACHE_LINE_WORDS = 16
# Elsewhere than on Windows a mapping is shared by default, and then gets no huge pages.
PRIVATE = mmap.ACCESS_DEFAULT if sys.platform == "win32" else mmap.ACCESS_COPY


def untouched_words(count: int, spare: int = 0) -> NDArray[np.uint32]:
    """`count + spare` zeros that take up memory only once written.

    They lie on huge pages as far as `count` fills those, since one is paid for whole.
    """
    size, huge = 4 * (count + spare), 4 * count // HUGE_PAGE * HUGE_PAGE
    region = mmap.mmap(-1, size + (HUGE_PAGE if huge else 0), access=PRIVATE)
    words = np.frombuffer(region, np.uint32)
    if not huge:
        return words
    start = -words.ctypes.data % HUGE_PAGE
    if sys.platform == "linux":
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE, start, huge)
            region.madvise(mmap.MADV_NOHUGEPAGE, start + huge)
    return words[start // 4 :][: count + spare]


class Arena:
    """Lays weights end to end, so that small matrices share huge pages too.

    A slab is freed with the last matrix in it.
    """

    SLAB_WORDS = 16 << 20

    def __init__(self) -> None:
        self._slab: Callable[[], NDArray[np.uint32] | None] = lambda: None
        self._taken = 0

    def take(self, count: int) -> NDArray[np.uint32]:
        slab = self._slab()
        if slab is None or self._taken + count > len(slab):
            # Through a memoryview, so that views of the slab refer to it and keep it alive.
            slab = np.frombuffer(untouched_words(max(count, self.SLAB_WORDS)).data, np.uint32)
            self._slab, self._taken = weakref.ref(slab), 0
        words = slab[self._taken :][:count]
        self._taken += count + -count % CACHE_LINE_WORDS
        return words


class Pool:
    """Lends out buffers, and takes each back when its last view is dropped.

    Left to malloc, activations of several MB fragment the heap, and each costs its page faults.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, NDArray[np.uint32]] = {}  # By address.
        self._idle: defaultdict[int, list[NDArray[np.uint32]]] = defaultdict(list)

    def words(self, count: int) -> NDArray[np.uint32]:
        """The words are not cleared."""
        size = 1 << (count - 1).bit_length()
        if idle := self._idle[size]:
            buffer = idle.pop()
        else:
            buffer = untouched_words(count, spare=size - count)
            self._buffers[buffer.ctypes.data] = buffer
        # Through a memoryview, so that views of the lease refer to it and not to the buffer.
        lease = np.frombuffer(buffer.data, np.uint32, count)
        weakref.finalize(lease, idle.append, buffer).atexit = False
        return lease

    def floats(self, shape: Sequence[int]) -> NDArray[np.float32]:
        return self.words(prod(shape)).view(np.float32).reshape(shape)

    def unleased(self, x: NDArray[Any]) -> NDArray[Any]:
        """A view of `x` that does not hold its lease, for a recording. Once the model has dropped
        `x` no later op reads it, so the next layer can write there although the recording lives."""
        address = x.ctypes.data
        for start, buffer in self._buffers.items():
            if 0 <= address - start < buffer.nbytes:
                return np.ndarray(x.shape, x.dtype, buffer, address - start, x.strides)
        return x
