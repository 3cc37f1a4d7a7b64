"""The layers that Gemma 4's towers for pictures and sound share."""

import math

import numpy as np
from numpy.typing import NDArray

from inlaid.ops import Buffer
from inlaid.weights import Weights

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


class ClippedLinear:
    """A matrix whose inputs and outputs are clamped to stored bounds, if the tower has them."""

    def __init__(
        self,
        weights: Weights,
        outputs: int,
        inputs: int,
        is_clipped: bool,
        order: NDArray[np.int64] | None = None,
    ) -> None:
        self.ops = weights.ops
        rows = weights.source("linear.weight", outputs, inputs)
        self.matrix = weights.pack(rows if order is None else rows.reordered(order))
        self.before, self.after = (
            (weights.scalar(f"{side}_min"), weights.scalar(f"{side}_max"))
            if is_clipped
            else UNBOUNDED
            for side in ("input", "output")
        )

    def __call__(self, x: Buffer) -> Buffer:
        return self._clamped(
            self.ops.linear(self._clamped(x, self.before), self.matrix), self.after
        )

    def _clamped(self, x: Buffer, bounds: Bounds) -> Buffer:
        return x if bounds == UNBOUNDED else self.ops.clamp(x, *bounds)


class Embedder:
    """Projects a tower's rows to the decoder's width."""

    def __init__(self, weights: Weights, inputs: int, width: int, eps: float) -> None:
        self.ops, self.norm = weights.ops, weights.unweighted_norm(inputs, eps)
        self.matrix = weights.unquantized().linear({"embedding_projection": width}, inputs)

    def __call__(self, x: Buffer) -> Buffer:
        return self.ops.linear(x, self.matrix, norm=self.norm)
