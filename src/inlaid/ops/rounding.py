"""How rows become int16, int8 and int4, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.ops.transfer import as_tensor
from inlaid.ops.types import Codes

ROTATION_BLOCK, WIDE_ROTATION = 64, 512
INT4_GROUP = 16
INT16_PEAK, LONGEST_ROW = 32_767, 46_000  # The product of two such rows fits in 32 bits.
# As in csrc/kernels/four_bits.h, which says where they come from.
LEVELS = (-128, -108, -84, -68, -52, -36, -20, -8, 4, 16, 28, 40, 52, 68, 88, 112)
PEAK_LEVELS = (-141, -134, -127, -120, -113, 102, 110, 118)


class Range(NamedTuple):
    """How far a row's int8 values go: less far on x86 without VNNI (csrc/kernels/runs.h)."""

    peak: int = 127
    pair_peak: int | None = None  # Of the sum of two neighbours.
    run_length: int | None = None  # Of the 16 values that one short sum meets.
    scales_runs: bool = False  # Whether those 16 have a scale of their own.


WHOLE_RANGE = Range()


class Ranges(NamedTuple):
    weights: Range = WHOLE_RANGE
    inputs: Range = WHOLE_RANGE
    int4_inputs: Range = WHOLE_RANGE
    int4_in_groups: bool = False  # Whether groups are summed apart, and not widened to int8.

    @property
    def rotation(self) -> int:
        """The widest blocks that int8 is rotated in. Runs with their own scales need no more."""
        return ROTATION_BLOCK if self.inputs.scales_runs else WIDE_ROTATION


@cache
def hadamard(device: torch.device, size: int = ROTATION_BLOCK) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div(size**0.5).to(device)


@cache
def signs(device: torch.device, width: int) -> Tensor:
    """As in csrc/kernels/rows.h."""
    bits = (torch.arange(width) % WIDE_ROTATION) ** 3 * 0x9E3779B1 >> 31 & 1
    return (1.0 - 2 * bits).to(device)


def rotate(x: Tensor, widest: int = ROTATION_BLOCK) -> Tensor:
    """A Hadamard rotation, which spreads outliers. It cancels between weights and inputs.

    Its blocks are the largest that divide the padded row, up to `widest`.
    """
    x = F.pad(x, (0, -x.shape[1] % ROTATION_BLOCK))
    if (size := gcd(x.shape[1], widest)) > ROTATION_BLOCK:
        x = x * signs(x.device, x.shape[1])
    return (x.unflatten(1, (-1, size)) @ hadamard(x.device, size)).flatten(1)


def quantize(
    x: Tensor, limits: Range = WHOLE_RANGE, rotation: int = ROTATION_BLOCK
) -> tuple[Tensor, Tensor]:
    """Rotate each row, then round it to int8: `[rows, padded width]` and `[rows, 1]` scales.

    Where runs have scales of their own, the values come multiplied by those, as floats.
    """
    rotated = rotate(x, rotation)
    steps = steps_of(rotated, limits)
    if not limits.scales_runs:
        return (rotated / steps).round().to(torch.int8), steps
    runs, (multiples, units) = in_runs(rotated), as_multiples(steps)
    return ((runs / (multiples * units)).round() * multiples).flatten(1), units.flatten(1)


def quantize_int16(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and their `[rows, 1]` scales. Steps this fine need no rotation."""
    steps = torch.maximum(x.abs().amax(1) / INT16_PEAK, x.norm(dim=1) / LONGEST_ROW) + 1e-18
    return (x / steps[:, None]).round().to(torch.int16), steps[:, None]


def in_runs(x: Tensor) -> Tensor:
    """`[rows, runs, steps, short sums, neighbours]`"""
    return x.unflatten(1, (-1, 8, 2, 2))


def steps_of(rotated: Tensor, limits: Range) -> Tensor:
    """The finest steps within `limits`: of each row, or of each short sum if those have scales."""
    runs = in_runs(rotated)
    axes = (2, 4) if limits.scales_runs else (1, 2, 3, 4)
    steps = (runs.abs().amax(axes, keepdim=True) + 1e-30) / limits.peak
    if limits.pair_peak:
        pairs = runs.sum(4, keepdim=True).abs()
        steps = torch.maximum(steps, pairs.amax(axes, keepdim=True) / limits.pair_peak)
    if limits.run_length:
        lengths = runs.norm(dim=(2, 4), keepdim=True)
        steps = torch.maximum(steps, lengths.amax(axes, keepdim=True) / limits.run_length)
    return steps if limits.scales_runs else steps.flatten(1)


def as_multiples(steps: Tensor) -> tuple[Tensor, Tensor]:
    """Short sums' steps as whole multiples of a unit for each row, whose sum then fits 32 bits."""
    units = steps.amax((1, 3), keepdim=True) / (0xFFFF // (2 * steps.shape[1]) - 1)
    return (steps / units).round() + 1, units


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
