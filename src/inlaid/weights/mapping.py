"""Tables that stay in their file, and are read a few rows at a time."""

import mmap
import sys
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from inlaid.weights.coded import Array


def map_array(file: Path, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A read-only array that ends where its mapping, its `base`, does."""
    lead, size = offset % mmap.ALLOCATIONGRANULARITY, prod(shape) * np.dtype(dtype).itemsize
    with file.open("rb") as opened:
        mapping = mmap.mmap(
            opened.fileno(), lead + size, access=mmap.ACCESS_READ, offset=offset - lead
        )
    return np.ndarray(shape, dtype, mapping, lead)


def take_rows(table: Array, rows: NDArray[np.int64]) -> Array:
    """Rows of a mapped table. They are asked for together, so that the disk reads them side by
    side, and without their neighbours."""
    if sys.platform != "win32" and isinstance(mapping := table.base, mmap.mmap):
        lead, size = len(mapping) - table.nbytes, table.strides[0]
        for start in (lead + row * size for row in set(rows.tolist())):
            mapping.madvise(
                mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE
            )
    return table[rows]
