"""The 4-bit codes of a tensor that has yet to be read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.ops import Codes

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Coded:
    """How a tensor is quantized, and a reader of its `Codes` by range of rows.

    Rows run through every axis but the last. All blocks have these levels and groups.
    """

    levels: NDArray[np.float32]  # The value of each code.
    group_of: NDArray[np.int32]  # The group of each input.
    groups: int
    has_zeros: bool
    read: Callable[[int, int], Iterator[Codes]] = lambda first, end: iter(())

    @property
    def row_bytes(self) -> int:
        return (len(self.group_of) + 1) // 2 + 2 * self.groups * (1 + self.has_zeros)

    def joins(self, other: "Coded") -> bool:
        """Whether the rows of both can make one matrix."""
        return (
            (self.groups, self.has_zeros) == (other.groups, other.has_zeros)
            and np.array_equal(self.levels, other.levels)
            and np.array_equal(self.group_of, other.group_of)
        )

    def from_row(self, first: int) -> "Coded":
        return replace(self, read=lambda a, b: self.read(first + a, first + b))

    def columns(self, first: int, end: int) -> "Coded":
        used, places = np.unique(self.group_of[first:end], return_inverse=True)
        group_of = places.astype(np.int32)

        def cut(x: Codes) -> Codes:
            zeros = None if x.zeros is None else x.zeros[:, used]
            return Codes(x.codes[:, first:end], x.levels, group_of, x.scales[:, used], zeros)

        return replace(
            self, group_of=group_of, groups=len(used), read=lambda a, b: map(cut, self.read(a, b))
        )

    def reordered(self, rows: int, reorder: Callable[[Array], Array]) -> "Coded":
        """`reorder` permutes the rows of an array, and is applied to codes, scales and zeros."""

        def read(first: int, end: int) -> Iterator[Codes]:
            blocks = list(self.read(0, rows))

            def moved(field: str) -> Array:
                return reorder(np.vstack([getattr(block, field) for block in blocks]))[first:end]

            zeros = moved("zeros") if self.has_zeros else None
            yield Codes(moved("codes"), self.levels, self.group_of, moved("scales"), zeros)

        return replace(self, read=read)

    def __mul__(self, factor: float) -> "Coded":
        def read(first: int, end: int) -> Iterator[Codes]:
            return (replace(x, scales=x.scales * np.float32(factor)) for x in self.read(first, end))

        return replace(self, read=read)
