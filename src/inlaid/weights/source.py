"""A stored tensor that has yet to be read, and the ways to rearrange it on its way in."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from inlaid.weights.coded import Array, Coded

Shape = tuple[int, ...]


class Factors(NamedTuple):
    """LoRA's two matrices. The adapter adds `b @ a` to the weights."""

    a: "Source"
    b: "Source"


@dataclass(frozen=True)
class Source:
    """Its values are read as numpy arrays, in the float type in which they are stored."""

    shape: Shape
    read: Callable[[int, int], Iterator[Array]]  # Consecutive blocks of a range of the first axis.
    coded: Coded | None = None  # The same values in 4 bits, until a change needs them as floats.
    # A stored matrix's name and its served adapters' factors. `mapped` drops both.
    name: str = ""
    updates: Mapping[str, Factors] = field(default_factory=dict)

    def arrays(self) -> Iterator[Array]:
        """Consecutive blocks of rows. They may be views of the file: copy to keep."""
        return self.read(0, self.shape[0])

    def whole(self, dtype: DTypeLike = np.float32) -> Array:
        """Reads all of the tensor into a new array."""
        return _joined(self.arrays(), self.shape, dtype)

    def rows(self, first: int, end: int) -> "Source":
        return Source(
            (end - first, *self.shape[1:]),
            lambda a, b: self.read(first + a, first + b),
            self.coded and self.coded.from_row(first * prod(self.shape[1:-1])),
            self.name,
            self._with_outputs(lambda b: b.rows(first, end)),
        )

    def columns(self, first: int, end: int) -> "Source":
        return Source(
            (self.shape[0], end - first),
            lambda a, b: (block[:, first:end] for block in self.read(a, b)),
            self.coded and self.coded.columns(first, end),
            self.name,
            {key: Factors(a.columns(first, end), b) for key, (a, b) in self.updates.items()},
        )

    def halves(self) -> tuple["Source", "Source"]:
        middle = self.shape[0] // 2
        return self.rows(0, middle), self.rows(middle, self.shape[0])

    def unstacked(self) -> list["Source"]:
        """A source for each index of the first axis, such as the experts of a packed tensor."""
        slabs = (self.rows(index, index + 1) for index in range(self.shape[0]))
        return [
            replace(slab.mapped(lambda x: x[0], *self.shape[1:]), coded=slab.coded)
            for slab in slabs
        ]

    def mapped(self, change: Callable[[Array], Array], *shape: int) -> "Source":
        """`change` maps the whole tensor, in its stored type, to `shape`; by default its own."""

        def read(first: int, end: int) -> Iterator[Array]:
            blocks = self.arrays()
            whole = next(blocks)
            if len(whole) < self.shape[0]:
                whole = _joined(chain([whole], blocks), self.shape, whole.dtype)
            next(blocks, None)  # A reader reports a block's progress when it is asked for the next.
            yield change(whole)[first:end]

        return Source(shape or self.shape, read)

    def transposed(self) -> "Source":
        return self.mapped(lambda x: x.T, *reversed(self.shape))

    def evens_then_odds(self, group: int) -> "Source":
        """Within each `group` rows, puts the even rows before the odd ones."""
        return self.reordered(np.arange(group).reshape(-1, 2).T.ravel())

    def reordered(self, order: NDArray[np.int64]) -> "Source":
        """Puts each `len(order)` rows in that order."""

        def reorder(x: Array) -> Array:
            return x.reshape(-1, len(order), *x.shape[1:])[:, order].reshape(x.shape)

        coded = self.coded if len(self.shape) == 2 else None
        return replace(
            self,
            read=self.mapped(reorder).read,
            coded=coded and coded.reordered(self.shape[0], reorder),
            updates=self._with_outputs(lambda b: b.reordered(order)),
        )

    def __mul__(self, factor: float) -> "Source":
        if factor == 1:
            return self
        return Source(
            self.shape,
            lambda a, b: (np.multiply(x, factor, dtype=np.float32) for x in self.read(a, b)),
            self.coded and self.coded * factor,
            self.name,
            self._with_outputs(lambda b: b * factor),
        )

    def _with_outputs(self, change: Callable[["Source"], "Source"]) -> dict[str, Factors]:
        return {key: Factors(a, change(b)) for key, (a, b) in self.updates.items()}


def zeros(*shape: int) -> Source:
    """Stands in for a tensor that a checkpoint does not have, such as a bias."""
    return Source(shape, lambda first, end: iter([np.zeros((end - first, *shape[1:]), np.float32)]))


def _joined(blocks: Iterator[Array], shape: Shape, dtype: DTypeLike) -> Array:
    """Holds one block at a time, since each keeps its part of the file open and resident."""
    whole, row = np.empty(shape, dtype), 0
    for block in blocks:
        whole[row : row + len(block)] = block
        row += len(block)
    return whole
