"""How rows become int8 and int4, in plain torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.ops.base import Codes

ROTATION_BLOCK = 64
INT4_GROUP = 16
# As in csrc/kernels/four_bits.h, which says where they come from.
LEVELS = (-127, -106, -82, -65, -49, -35, -21, -9, 3, 14, 26, 39, 52, 67, 86, 111)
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


@cache
def hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION_BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div(ROTATION_BLOCK**0.5).to(device)


def rotate(x: Tensor) -> Tensor:
    """Weights and inputs turn alike, so their product is unchanged, but outliers are spread out."""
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


def quantize_int4(x: Tensor) -> tuple[Codes, Tensor]:
    """Likewise, to codes whose values are then rounded to int8. Each group's scale is searched."""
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
    step = scales.abs().amax(1, keepdim=True) / 127 + 1e-30
    scales = (scales / step).round()
    codes = torch.bucketize(groups / (scales * step), bounds).flatten(1).byte()
    group_of = torch.arange(codes.shape[1], dtype=torch.int32, device=x.device) // INT4_GROUP
    return Codes(codes, levels / 128, group_of, scales[..., 0]), 128 * step[:, 0]


@dataclass(frozen=True, eq=False)
class Nibbles:
    """Codes, two to a byte."""

    paired: Codes

    @classmethod
    def joined(cls, blocks: Iterable[Codes], device: torch.device) -> "Nibbles":
        pairs, scales, zeros = [], [], []
        for block in blocks:
            codes = F.pad(block.codes, (0, block.codes.shape[1] % 2))
            pairs.append(codes[:, ::2] | codes[:, 1::2] << 4)
            scales.append(block.scales)
            zeros += [] if block.zeros is None else [block.zeros.to(torch.int8)]
        tensors = torch.cat(pairs), block.levels, block.group_of, torch.cat(scales)
        moved = [tensor.to(device) for tensor in tensors]
        return cls(Codes(*moved, *([torch.cat(zeros).to(device)] if zeros else [])))

    def decoded(self) -> Tensor:
        pairs, inputs = self.paired.codes, len(self.paired.group_of)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)[:, :inputs]
        return replace(self.paired, codes=codes).decoded()
