"""The kernels' buffer: a numpy array that shows only its views."""

from itertools import accumulate, pairwise
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray


class CpuBuffer:
    __slots__ = ("_array",)
    __array_ufunc__ = None  # numpy's operators refuse it too.

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def __array__(self, *options: object, **more: object) -> NoReturn:
        raise TypeError("a buffer's values can be read only through Ops.download")

    def __repr__(self) -> str:
        return f"CpuBuffer(shape={self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: int | slice | tuple[int | slice | None, ...], /) -> Self:
        axes = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(axis, int | np.integer | slice | None) for axis in axes):
            raise TypeError("a buffer is indexed by integers and slices; use Ops.gather for rows")
        return type(self)(self._array[(*axes, ...)])  # The ellipsis keeps one value a view.

    def view(self, *shape: int) -> Self:
        return type(self)(self._array.reshape(shape, copy=False))

    def split(self, sizes: int | list[int], /, dim: int = 0) -> tuple[Self, ...]:
        length, whole = self.shape[dim], (slice(None),) * dim
        ends = (
            [*range(sizes, length, sizes), length] if isinstance(sizes, int) else accumulate(sizes)
        )
        spans = pairwise([0, *ends])
        return tuple(type(self)(self._array[(*whole, slice(*span))]) for span in spans)

    def chunk(self, count: int, /, dim: int = 0) -> tuple[Self, ...]:
        return self.split(-(-self.shape[dim] // count), dim)
