"""Memory for the native kernels."""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HUGE_PAGE = 2 << 20
CACHE_LINE_WORDS = 16


def untouched_words(count: int, spare: int = 0) -> NDArray[np.uint32]:
    """`count + spare` zeros that take up memory only once written.

    They lie on huge pages as far as `count` fills those, since one is paid for whole.
    """
    size, huge = 4 * (count + spare), 4 * count // HUGE_PAGE * HUGE_PAGE
    region = mmap.mmap(-1, size + (HUGE_PAGE if huge else 0), flags=mmap.MAP_PRIVATE)
    words = np.frombuffer(region, np.uint32)
    if not huge:
        return words
    start = -words.ctypes.data % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE, start, huge)
            region.madvise(mmap.MADV_NOHUGEPAGE, start + huge)
    return words[start // 4 :][: count + spare]


class Arena:
    """Lays weights end to end, so that small matrices share huge pages too."""

    SLAB_WORDS = 16 << 20

    def __init__(self) -> None:
        self._free: NDArray[np.uint32] = np.empty(0, np.uint32)

    def take(self, count: int) -> NDArray[np.uint32]:
        if count > len(self._free):
            self._free = untouched_words(max(count, self.SLAB_WORDS))
        words = self._free[:count]
        self._free = self._free[count + -count % CACHE_LINE_WORDS :]
        return words


class Pool:
    """Lends out buffers, and takes each back when its last view is dropped.

    Left to malloc, activations of several MB fragment the heap, and each costs its page faults.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, NDArray[np.uint32]] = {}  # By address.
        self._idle: defaultdict[int, list[NDArray[np.uint32]]] = defaultdict(list)

    def words(self, count: int) -> NDArray[np.uint32]:
        """Whatever they last held is still in them."""
        size = 1 << (count - 1).bit_length()
        if idle := self._idle[size]:
            buffer = idle.pop()
        else:
            buffer = untouched_words(count, spare=size - count)
            self._buffers[buffer.ctypes.data] = buffer
        lease = buffer[:count]
        weakref.finalize(lease, idle.append, buffer).atexit = False
        return lease

    def tensor(self, rows: int, width: int) -> Tensor:
        words = torch.from_numpy(self.words(rows * width))  # Its storage holds the lease.
        return words.view(torch.float32).view(rows, width)

    def unleased(self, x: Tensor) -> Tensor:
        """The same memory, for a recording: once the model has dropped `x`, no later op reads it,
        so the next layer can write there again although the recording lives on."""
        if (buffer := self._buffers.get(x.untyped_storage().data_ptr())) is None:
            return x
        whole = torch.from_numpy(buffer).view(x.dtype)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())
