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


def untouched_words(count: int) -> NDArray[np.uint32]:
    """Zeros that take up memory only once written, on huge pages where the system has them."""
    huge = 4 * count >= HUGE_PAGE
    region = mmap.mmap(-1, 4 * count + huge * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    words = np.frombuffer(region, np.uint32)
    if not huge:
        return words
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    start = -words.ctypes.data % HUGE_PAGE // 4
    return words[start : start + count]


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


class Recycler:
    """Outputs for a step that is being recorded.

    Once the model has dropped a tensor, no later op reads it, and the next layer can write there
    again. So the model gets a lease on each buffer, while the recording holds the buffer itself.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # By address.
        self._idle: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def empty(self, rows: int, width: int) -> Tensor:
        idle = self._idle[rows, width]
        buffer = idle.pop() if idle else torch.empty(rows, width, dtype=torch.float32)
        self._buffers[buffer.data_ptr()] = buffer
        lease = buffer.numpy()  # Lives as long as the tensor below, or any view of it.
        weakref.finalize(lease, idle.append, buffer)
        return torch.from_numpy(lease)

    def array(self, x: Tensor) -> NDArray[np.float32]:
        """The memory of `x`, without prolonging its lease."""
        if (buffer := self._buffers.get(x.untyped_storage().data_ptr())) is not None:
            x = buffer.as_strided(x.shape, x.stride(), x.storage_offset())
        return x.numpy()
