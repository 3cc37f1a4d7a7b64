"""How rows become int8 and int4, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.ops.transfer import as_tensor
from inlaid.ops.types import Codes

ROTATION_BLOCK = 64
INT4_GROUP = 16
# As in csrc/kernels/four_bits.h, which says where they come from.
LEVELS = (-128, -108, -84, -68, -52, -36, -20, -8, 4, 16, 28, 40, 52, 68, 88, 112)
PEAK_LEVELS = (-141, -134, -127, -120, -113, 102, 110, 118)


class Range(NamedTuple):
    """How far a row's int8 values go: less far on x86 without VNNI (kernels/{formats,runs}.h)."""

    peak: int = 127
    pair_peak: int | None = None  # Of the sum of two neighbours.
    run_length: int | None = None  # Of the vector that has two neighbours from each eighth.


WHOLE_RANGE = Range()


class Ranges(NamedTuple):
    weights: Range = WHOLE_RANGE
    inputs: Range = WHOLE_RANGE
    int4_inputs: Range = WHOLE_RANGE
    int4_in_groups: bool = False  # Whether groups are summed apart, and not widened to int8.


@cache
def hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION_BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div(ROTATION_BLOCK**0.5).to(device)


def rotate(x: Tensor) -> Tensor:
    """A Hadamard rotation, which spreads outliers. It cancels between weights and inputs."""
    blocks = F.pad(x, (0, -x.shape[1] % ROTATION_BLOCK)).unflatten(1, (-1, ROTATION_BLOCK))
    return (blocks @ hadamard(x.device)).flatten(1)


def quantize(x: Tensor, limits: Range = WHOLE_RANGE) -> tuple[Tensor, Tensor]:
    """Rotate each row, then round it to int8: `[rows, padded width]` and `[rows, 1]` scales."""
    rotated = rotate(x)
    scales = (rotated.abs().amax(1, keepdim=True) + 1e-30) / limits.peak
    if limits.pair_peak:
        pairs = rotated[:, ::2] + rotated[:, 1::2]
        scales = torch.maximum(scales, pairs.abs().amax(1, keepdim=True) / limits.pair_peak)
    if limits.run_length:
        lengths = rotated.unflatten(1, (8, -1, 2)).norm(dim=(1, 3))
        scales = torch.maximum(scales, lengths.amax(1, keepdim=True) / limits.run_length)
    return (rotated / scales).round().to(torch.int8), scales


def quantize_int4(x: Tensor, in_groups: bool = False) -> tuple["Nibbles", Tensor]:
    """Rotate each row, then search each group's scale for 4-bit codes. Also gives row scales."""
    groups = rotate(x).unflatten(1, (-1, INT4_GROUP))
    levels = torch.tensor(LEVELS, dtype=torch.float32, device=x.device)
    bounds = (levels[1:] + levels[:-1]) / 2
    peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True)) + 1e-30
    best = scales = torch.zeros_like(peaks)
    for level in PEAK_LEVELS:
        chosen = levels[torch.bucketize(groups / peaks * level, bounds)]
        products = (groups * chosen).sum(2, keepdim=True)
        fitted = products / chosen.square().sum(2, keepdim=True)
        scales = torch.where(fitted * products <= best, scales, fitted)
        best = torch.maximum(best, fitted * products)
    peak = min(127, 0xFFFF // groups.shape[1]) if in_groups else 127
    step = scales.abs().amax(1, keepdim=True) / peak + 1e-30
    scales = (scales / step).round()
    codes = torch.bucketize(groups / (scales * step), bounds).flatten(1).byte()
    group_of = torch.arange(codes.shape[1], dtype=torch.int32, device=x.device) // INT4_GROUP
    return Nibbles(_paired(codes), levels / 128, group_of, scales[..., 0]), 128 * step[:, 0]


@dataclass(frozen=True, eq=False)
class Nibbles:
    """`Codes` as tensors, with two codes in a byte."""

    pairs: Tensor
    levels: Tensor
    group_of: Tensor
    scales: Tensor
    zeros: Tensor | None = None

    @classmethod
    def of(cls, block: Codes, device: torch.device) -> "Nibbles":
        arrays = block.codes, block.levels, block.group_of, block.scales
        codes, *tables = (as_tensor(array).to(device, copy=True) for array in arrays)
        zeros = [] if block.zeros is None else [as_tensor(block.zeros).to(device, torch.int8)]
        return cls(_paired(codes), *tables, *zeros)

    @staticmethod
    def joined(parts: Sequence["Nibbles"]) -> "Nibbles":
        zeros = [part.zeros for part in parts if part.zeros is not None]
        return replace(
            parts[0],
            pairs=torch.cat([part.pairs for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            zeros=torch.cat(zeros) if zeros else None,
        )

    def decoded(self) -> Tensor:
        codes = torch.stack([self.pairs & 15, self.pairs >> 4], dim=2).flatten(1)
        levels = self.levels[codes[:, : len(self.group_of)].int()]
        if self.zeros is not None:
            levels -= self.zeros[:, self.group_of]
        return levels * self.scales[:, self.group_of]


def _paired(codes: Tensor) -> Tensor:
    even = F.pad(codes, (0, codes.shape[1] % 2))
    return even[:, ::2] | even[:, 1::2] << 4
