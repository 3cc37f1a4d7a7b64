"""A stored tensor that has yet to be read, and the ways to rearrange it on its way in."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from inlaid.weights.coded import Coded

Shape = tuple[int, ...]


class Factors(NamedTuple):
    """An adapter adds `b @ a` to a matrix."""

    a: "Source"
    b: "Source"


@dataclass(frozen=True)
class Source:
    shape: Shape
    read: Callable[[int, int], Iterator[Tensor]]  # Consecutive blocks of a range of the first axis.
    coded: Coded | None = None  # The same values in 4 bits, until a change needs them as floats.
    # Of a stored matrix, for as long as its adapters' factors can follow it through each change.
    name: str = ""
    updates: Mapping[str, Factors] = field(default_factory=dict)

    def blocks(self) -> Iterator[Tensor]:
        return self.read(0, self.shape[0])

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
        """One for each place on the first axis, such as the experts of a packed tensor."""
        slabs = (self.rows(index, index + 1) for index in range(self.shape[0]))
        return [
            replace(slab.changed(lambda x: x[0], *self.shape[1:]), coded=slab.coded)
            for slab in slabs
        ]

    def changed(self, change: Callable[[Tensor], Tensor], *shape: int) -> "Source":
        """`change` gets the tensor whole, and gives one of `shape`; by default, of the same."""

        def read(first: int, end: int) -> Iterator[Tensor]:
            blocks = list(self.blocks())
            yield change(blocks[0] if len(blocks) == 1 else torch.cat(blocks))[first:end]

        return Source(shape or self.shape, read)

    def transposed(self) -> "Source":
        return self.changed(lambda x: x.T, *reversed(self.shape))

    def evens_then_odds(self, group: int) -> "Source":
        """Reorders each `group` rows."""

        def reorder(x: Tensor) -> Tensor:
            return x.unflatten(0, (-1, group // 2, 2)).transpose(1, 2).flatten(0, 2)

        coded = self.coded if len(self.shape) == 2 else None
        return replace(
            self,
            read=self.changed(reorder).read,
            coded=coded and coded.reordered(self.shape[0], reorder),
            updates=self._with_outputs(lambda b: b.evens_then_odds(group)),
        )

    def __mul__(self, factor: float) -> "Source":
        if factor == 1:
            return self
        return Source(
            self.shape,
            lambda a, b: (x.float() * factor for x in self.read(a, b)),
            self.coded and self.coded * factor,
            self.name,
            self._with_outputs(lambda b: b * factor),
        )

    def _with_outputs(self, change: Callable[["Source"], "Source"]) -> dict[str, Factors]:
        return {key: Factors(a, change(b)) for key, (a, b) in self.updates.items()}


def zeros(*shape: int) -> Source:
    """In place of a tensor that a checkpoint does without."""
    return Source(shape, lambda first, end: iter([torch.zeros(end - first, *shape[1:])]))
