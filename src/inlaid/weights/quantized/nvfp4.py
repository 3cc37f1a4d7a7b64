"""NVFP4: E2M1 pairs, times an FP8 scale for each 16 inputs, times one for each matrix."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from inlaid.ops import Codes
from inlaid.weights.coded import Coded
from inlaid.weights.quantized.scheme import FLOATS, Parts, Scheme, in_groups, source_of, unpacked
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import in_blocks

GROUP = 16
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LEVELS = torch.cat([MAGNITUDES, -MAGNITUDES])
SUFFIXES = ((".scale", ".scale2"), ("_scale", "_scale_2"))  # Inkling's, and ModelOpt's own.


class Nvfp4(Scheme):
    def outline(self, shape: Shape) -> Coded | None:
        return in_groups(LEVELS, shape[-1], GROUP) if len(shape) > 1 else None

    def assemble(self, parts: Parts) -> Iterator[tuple[str, Source]]:
        for fine, coarse in SUFFIXES:
            for name in parts.prefixes(coarse):
                yield name, _source(parts, name, fine, coarse)


def _source(parts: Parts, name: str, fine: str, coarse: str) -> Source:
    weight = parts.take(name, ("U8",))
    *experts, outputs, pairs = weight.shape
    coding = in_groups(LEVELS, 2 * pairs, GROUP)
    scales = parts.take(name + fine, ("F8_E4M3",), (*experts, outputs, coding.groups))
    factors = parts.take(name + coarse, FLOATS, tuple(experts), (*experts, 1))

    def read(first: int, end: int) -> Iterator[Codes]:
        for expert in range(first // outputs, -(-end // outputs)):
            start, slab = expert * outputs, [slice(expert, expert + 1)] if experts else []
            factor = parts.read(factors).flatten()[expert].float()
            for rows in in_blocks(max(first - start, 0), min(end - start, outputs), 2 * pairs):
                codes, units = (parts.read(x, *slab, rows).flatten(0, -2) for x in (weight, scales))
                yield Codes(unpacked(codes, 4), LEVELS, coding.group_of, units.float() * factor)

    return source_of((*experts, outputs, 2 * pairs), replace(coding, read=read))
