"""FP8 and int8: a byte for each weight, with a scale and perhaps a zero point for each tensor,
channel or block."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from inlaid.weights.coded import Array
from inlaid.weights.quantized.scheme import FLOATS, Parts, Scheme, widened
from inlaid.weights.source import Source
from inlaid.weights.tensors import in_blocks

BYTE_TYPES = ("F8_E4M3", "F8_E5M2", "I8")


class Scaled(Scheme):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._block = settings.get("weight_block_size") or (0, 0)

    def find(self, parts: Parts) -> list[str]:
        return [
            name
            for name, tensor in parts.left.items()
            if tensor.dtype in BYTE_TYPES and not name.endswith(("_scale", "_zero_point"))
        ]

    def source(self, parts: Parts, name: str) -> Source:
        # Despite its name, an inverse scale is multiplied too.
        suffix = "_scale_inv" if f"{name}_scale_inv" in parts.left else "_scale"
        weight, scales = parts.take(name, BYTE_TYPES), parts.take(name + suffix, FLOATS)
        zeros = None
        if f"{name}_zero_point" in parts.left:
            zeros = parts.take(f"{name}_zero_point", BYTE_TYPES, scales.shape)
        shape = weight.shape
        counts = scales.shape + (1,) * (len(shape) - len(scales.shape))
        stated = (0,) * (len(shape) - 2) + tuple(self._block)
        if not len(shape) == len(counts) == len(stated) or not all(
            sizes := list(map(_block_size, shape, counts, stated))
        ):
            raise ValueError(f"{scales.name} is {list(scales.shape)}, unfit for {list(shape)}")

        def spread(table: Array, rows: slice) -> Array:
            """Expands a value for each block, so that it broadcasts over those rows of weights."""
            values = table.reshape(counts)[np.arange(rows.start, rows.stop) // sizes[0]]
            for axis in range(1, len(shape)):
                if counts[axis] > 1:
                    values = values.take(np.arange(shape[axis]) // sizes[axis], axis)
            return values

        def read(first: int, end: int) -> Iterator[Array]:
            factors = parts.read(scales).astype(np.float32)
            for rows in in_blocks(first, end, prod(shape[1:])):
                values = widened(parts.read(weight, rows))
                if zeros:
                    values -= spread(parts.read(zeros).astype(np.float32), rows)
                values *= spread(factors, rows)
                yield values

        return Source(shape, read)


def _block_size(length: int, count: int, stated: int) -> int:
    """The size of each of `count` blocks along an axis, or 0 if there cannot be that many."""
    if stated and count == -(-length // stated):
        return stated
    return length // count if count and length % count == 0 else 0
