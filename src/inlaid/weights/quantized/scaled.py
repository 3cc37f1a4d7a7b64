"""FP8 and int8: a byte for each weight, times a scale for each tensor, channel or block."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from inlaid.weights.quantized.scheme import FLOATS, Parts, Scheme
from inlaid.weights.source import Source
from inlaid.weights.tensors import Stored, in_blocks

BYTE_TYPES = ("F8_E4M3", "F8_E5M2", "I8")


class Scaled(Scheme):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._block = settings.get("weight_block_size") or (0, 0)

    def assemble(self, parts: Parts) -> Iterator[tuple[str, Source]]:
        for name in [name for name, tensor in parts.left.items() if tensor.dtype in BYTE_TYPES]:
            # Despite its name, an inverse scale is multiplied too.
            suffix = "_scale_inv" if f"{name}_scale_inv" in parts.left else "_scale"
            weight, scales = parts.take(name, BYTE_TYPES), parts.take(name + suffix, FLOATS)
            yield name, self._source(parts, weight, scales)

    def _source(self, parts: Parts, weight: Stored, scales: Stored) -> Source:
        shape = weight.shape
        counts = scales.shape + (1,) * (len(shape) - len(scales.shape))
        stated = (0,) * (len(shape) - 2) + tuple(self._block)
        if not len(shape) == len(counts) == len(stated) or not all(
            sizes := list(map(_block_size, shape, counts, stated))
        ):
            raise ValueError(f"{scales.name} is {list(scales.shape)}, unfit for {list(shape)}")

        def read(first: int, end: int) -> Iterator[Tensor]:
            table = parts.read(scales).float().view(counts)
            for rows in in_blocks(first, end, prod(shape[1:])):
                factors = table[torch.arange(rows.start, rows.stop) // sizes[0]]
                for axis in range(1, len(shape)):
                    if counts[axis] > 1:
                        factors = factors.index_select(
                            axis, torch.arange(shape[axis]) // sizes[axis]
                        )
                yield parts.read(weight, rows).float() * factors

        return Source(shape, read)


def _block_size(length: int, count: int, stated: int) -> int:
    """Of `count` blocks along an axis, or 0 if there cannot be that many."""
    if stated and count == -(-length // stated):
        return stated
    return length // count if count and length % count == 0 else 0
