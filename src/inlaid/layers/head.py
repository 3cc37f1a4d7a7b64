"""Loads a decoder's head, with the unquantized rows that its likeliest tokens are rescored by."""

from collections.abc import Iterator
from math import prod

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from inlaid.ops import Buffer, ExactRows, Matrix
from inlaid.weights import Source, Weights

# The rows of a head that is not tied take memory from the KV cache. So they are kept only up to
# this size, and never under int4, which is chosen to save memory.
MAX_EXTRA_BYTES = 128 << 20


def load_head(
    weights: Weights, name: str, rows: Source, scale: float, tied: Buffer | None
) -> tuple[Matrix, ExactRows | None]:
    """The head's matrix, which is `rows` times `scale`, and `rows` in bf16 if it is to be rescored.

    `tied` holds the embeddings, if the config says that the tensor `name` shares them.
    """
    table = None
    if weights.ops.rescores and weights.precision in ("int4", "int8") and not rows.coded:
        if tied is not None:
            # A checkpoint may store a tied head all the same, and an adapter may change only one.
            # The memory plan, made from the config, has no room for a second table then.
            may_differ = weights.has(name) or weights.adaptation.merged
            if not (may_differ and _differs(weights, rows, tied)):
                table = tied[: rows.shape[0]]
        elif weights.precision == "int8" and 2 * prod(rows.shape) <= MAX_EXTRA_BYTES:
            table = weights.keep(rows, ml_dtypes.bfloat16)
    if table is None:  # 4 bits are enough to find the likeliest tokens, but not to choose one.
        return weights.sensitive().pack(rows * scale), None
    return weights.pack(rows * scale), ExactRows(table, scale)


def _differs(weights: Weights, rows: Source, table: Buffer) -> bool:
    """The answer is loaded as a tensor, so the weight cache keeps it. In a survey it is no."""

    def compare(*_: int) -> Iterator[NDArray[np.bool_]]:
        bits, first = weights.ops.download(table).view(np.uint16), 0
        for block in rows.arrays():
            own = block.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)
            if not np.array_equal(own, bits[first : (first := first + len(block))]):
                return iter([np.array([True])])
        return iter([np.array([False])])

    return bool(weights.keep_array(Source((1,), compare))[0])
