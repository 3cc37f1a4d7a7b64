"""NVFP4: E2M1 pairs, times an FP8 scale for each 16 inputs, times one for each matrix."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inlaid.ops import Codes
from inlaid.weights.coded import Coded
from inlaid.weights.quantized.scheme import (
    FLOATS,
    Parts,
    Scheme,
    in_groups,
    source_of,
    unpacked,
    widened,
)
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import in_blocks

GROUP = 16
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
LEVELS = np.concatenate([MAGNITUDES, -MAGNITUDES])


class Naming(NamedTuple):
    """What one library appends to a weight's name, for each of its three tensors."""

    codes: str
    fine: str
    coarse: str
    divides: bool = False  # The coarse scale is stored as its reciprocal.


NAMINGS = (
    Naming("", "_scale", "_scale_2"),  # ModelOpt
    Naming("", ".scale", ".scale2"),  # Checkpoints with packed experts
    Naming("_packed", "_scale", "_global_scale", divides=True),  # compressed-tensors
)


class Nvfp4(Scheme):
    def outline(self, shape: Shape) -> Coded | None:
        return in_groups(LEVELS, shape[-1], GROUP) if len(shape) > 1 else None

    def find(self, parts: Parts) -> list[str]:
        return [name for naming in NAMINGS for name in parts.prefixes(naming.coarse)]

    def source(self, parts: Parts, name: str) -> Source:
        for naming in NAMINGS:
            if name + naming.coarse in parts.left:
                return _source(parts, name, naming)
        raise ValueError(f"{name} has no scale for the whole matrix")


def _source(parts: Parts, name: str, naming: Naming) -> Source:
    weight = parts.take(name + naming.codes, ("U8",))
    *experts, outputs, pairs = weight.shape
    coding = in_groups(LEVELS, 2 * pairs, GROUP)
    scales = parts.take(name + naming.fine, ("F8_E4M3",), (*experts, outputs, coding.groups))
    factors = parts.take(name + naming.coarse, FLOATS, tuple(experts), (*experts, 1))

    def read(first: int, end: int) -> Iterator[Codes]:
        for expert in range(first // outputs, -(-end // outputs)):
            start, slab = expert * outputs, [slice(expert, expert + 1)] if experts else []
            factor = parts.read(factors).astype(np.float32).ravel()[expert]
            factor = 1 / factor if naming.divides else factor
            for rows in in_blocks(max(first - start, 0), min(end - start, outputs), 2 * pairs):
                codes = unpacked(parts.read(weight, *slab, rows).reshape(-1, pairs), 4)
                units = widened(parts.read(scales, *slab, rows)).reshape(len(codes), -1)
                yield Codes(codes, LEVELS, coding.group_of, units * factor)

    return source_of((*experts, outputs, 2 * pairs), replace(coding, read=read))
