"""The 4-bit codes of a tensor that has yet to be read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inlaid.ops import Codes


@dataclass(frozen=True, eq=False)
class Coded:
    """Its rows run through every axis but the last. All blocks have these levels and groups."""

    levels: Tensor
    group_of: Tensor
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
            and torch.equal(self.levels, other.levels)
            and torch.equal(self.group_of, other.group_of)
        )

    def from_row(self, first: int) -> "Coded":
        return replace(self, read=lambda a, b: self.read(first + a, first + b))

    def columns(self, first: int, end: int) -> "Coded":
        used, places = self.group_of[first:end].unique(return_inverse=True)
        group_of = places.int()

        def cut(x: Codes) -> Codes:
            zeros = None if x.zeros is None else x.zeros[:, used]
            return Codes(x.codes[:, first:end], x.levels, group_of, x.scales[:, used], zeros)

        return replace(
            self, group_of=group_of, groups=len(used), read=lambda a, b: map(cut, self.read(a, b))
        )

    def reordered(self, rows: int, reorder: Callable[[Tensor], Tensor]) -> "Coded":
        """`reorder` moves the rows of whatever it is given."""

        def read(first: int, end: int) -> Iterator[Codes]:
            blocks = list(self.read(0, rows))

            def moved(field: str) -> Tensor:
                return reorder(torch.cat([getattr(block, field) for block in blocks]))[first:end]

            zeros = moved("zeros") if self.has_zeros else None
            yield Codes(moved("codes"), self.levels, self.group_of, moved("scales"), zeros)

        return replace(self, read=read)

    def __mul__(self, factor: float) -> "Coded":
        def read(first: int, end: int) -> Iterator[Codes]:
            return (replace(x, scales=x.scales * factor) for x in self.read(first, end))

        return replace(self, read=read)
