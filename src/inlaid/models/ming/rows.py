"""Layers of the flow over `[frames, channels]` rows, as wide as their stored tensors."""

from collections.abc import Generator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.ops import Buffer, Matrix, Ops
from inlaid.weights import Weights

NORM_EPS = 1e-5

# Work that yields wherever other requests may run, as an encoder does.
Steps = Generator[None, None, Tensor]


def tensor(buffer: Buffer) -> Tensor:
    """The vocoder computes with torch, so it runs on ops whose buffers are tensors."""
    assert isinstance(buffer, Tensor)
    return buffer


def linear(weights: Weights, name: str, inputs: int, outputs: int | None = None) -> Matrix:
    return weights.linear({name: outputs or weights.size(f"{name}.weight", 0)}, inputs, bias=True)


def waves(positions: Tensor, pairs: int, last: int) -> tuple[Tensor, Tensor]:
    """Sines and cosines, `[positions, pairs]`, whose rate falls from 1 to 1e-4 at pair `last`."""
    rates = 1e4 ** (-torch.arange(pairs, dtype=torch.float64) / last)
    angles = positions.double()[:, None] * rates
    return angles.sin().float(), angles.cos().float()


class Convolution:
    """A causal convolution, or with `ahead` one over the next frames, run as a linear layer."""

    def __init__(
        self, weights: Weights, name: str, inputs: int, outputs: int, ahead: bool = False
    ) -> None:
        self.ops: Ops[Any] = weights.ops
        self.taps = taps = weights.size(f"{name}.weight", 2)
        self.padding = (0, 0, 0, taps - 1) if ahead else (0, 0, taps - 1, 0)
        kernel = weights.source(f"{name}.weight", outputs, inputs, taps)
        self.matrix = weights.pack(
            kernel.mapped(lambda x: x.mT, outputs, taps, inputs),
            bias=[weights.source(f"{name}.bias", outputs)],
        )

    def __call__(self, x: Tensor, sequences: int = 1, residual: Tensor | None = None) -> Tensor:
        """`x` holds `sequences` of one length, end to end."""
        if self.taps > 1:
            padded = F.pad(x.unflatten(0, (sequences, -1)), self.padding)
            x = padded.unfold(1, self.taps, 1).mT.contiguous().view(len(x), -1)
        return self.ops.linear(x, self.matrix, residual=residual)
