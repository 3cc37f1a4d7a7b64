"""A check, before a model loads, that each Triton kernel agrees with the torch op on this GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inlaid.errors import one_line
from inlaid.ops.portable import TorchOps
from inlaid.ops.types import (
    CONTINUED,
    FRESH,
    AttentionMetadata,
    Cache,
    DeltaRule,
    Experts,
    Heads,
    Matrix,
    Norm,
    Precision,
    Rotation,
    unquantized,
)

# The largest difference, as a share of the largest value. In bf16 each back end rounds to 8 bits
# at several points, and in int8 a value on a rounding boundary may fall either way.
TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "bf16": 2e-2, "int8": 2e-2}
# Two sequences. One crosses from page to page, and no size is a multiple of a tile.
LENGTHS, PAGES, PAGE_COUNT = [37, 5], [[2, 0], [1]], 3
HEAD_SIZE, GROUP, WIDTH, HIDDEN = 24, 2, 40, 24


class Problem:
    """Small inputs for one back end. Every back end gets the same values."""

    def __init__(self, ops: TorchOps, precision: Precision) -> None:
        self._ops, self._precision = ops, precision
        self._generator = torch.Generator().manual_seed(0)

    def cache_write(self) -> Tensor:
        cache, q = self._filled_cache()
        return torch.cat([q.flatten(), cache.packed.float().flatten()])

    def attention(self) -> Tensor:
        """Attention in a prefill, a decode step, an encoder, and with a window, bias and gain."""
        (cache, q), whole = self._filled_cache(), self._metadata(LENGTHS)
        attend = partial(self._ops.attend, scale=HEAD_SIZE**-0.5)
        bias, gain = self._normal(len(q), GROUP * 9), self._normal(len(q), 1).sigmoid() + 0.5
        return torch.cat(
            [
                attend(q, cache, whole),
                attend(q[:2], cache, self._metadata([1, 1])),
                attend(q, cache, whole, causal=False),
                attend(q, cache, whole, window=9, bias=bias, gain=gain),
            ]
        )

    def convolution(self) -> Tensor:
        """The second call goes on from the state that the first one left."""
        taps, state = self._normal(4, WIDTH), self._ops.new_state(PAGE_COUNT, 4, WIDTH).zero_()
        before = [length - 1 for length in LENGTHS]
        steps = (before, before), ([1, 1], LENGTHS)
        outputs = [
            self._ops.convolve(self._normal(sum(n), WIDTH), taps, state, self._metadata(n, lengths))
            for n, lengths in steps
        ]
        return torch.cat(outputs)

    def delta_rule(self) -> Tensor:
        """In the second call, one sequence goes on from a slot and another begins."""
        channels = 2 * HEAD_SIZE + GROUP * WIDTH
        norm = Norm(self._normal(WIDTH), None, 1e-6, centered=False)
        rule = DeltaRule(1, HEAD_SIZE, self._normal(4, channels), self._normal(GROUP).abs(), norm)
        state = self._ops.new_slots(2, rule.state_floats).zero_()

        def step(*slots: tuple[int, int]) -> Tensor:
            x, gates = (self._normal(len(slots), n) for n in (channels + GROUP * WIDTH, 2 * GROUP))
            return self._ops.delta_rule(x, gates, rule, state, self._ops.upload(np.array(slots)))

        first = step((FRESH, -1), (CONTINUED, 1))
        return torch.cat([first, step((1, -1), (CONTINUED, 0), (FRESH, -1))])

    def experts(self) -> Tensor:
        def matrices(outputs: int, inputs: int, gated: bool) -> list[Matrix]:
            shape, rows = Matrix(outputs, inputs, self._precision, gated), outputs * (1 + gated)
            return [self._ops.pack(shape, [self._weights(rows, inputs)]) for _ in range(3)]

        experts = Experts[Tensor](
            matrices(HIDDEN, WIDTH, True), matrices(WIDTH, HIDDEN, False), chosen=2
        )
        return self._ops.experts(self._normal(5, WIDTH), self._normal(5, 3), experts)

    def _filled_cache(self) -> tuple[Cache, Tensor]:
        """A cache with keys and values in it, and the rotated queries."""
        cache = self._ops.new_cache(Heads(1, HEAD_SIZE, unquantized(self._precision)), PAGE_COUNT)
        cache.packed.zero_()
        q, k, v = (self._normal(sum(LENGTHS), n * HEAD_SIZE) for n in (GROUP, 1, 1))
        angles = self._normal(len(q), HEAD_SIZE // 2)
        rotation = Rotation(angles.cos(), angles.sin())
        self._ops.write_cache(q, k, v, cache, self._metadata(LENGTHS), rotation=rotation)
        return cache, q

    def _metadata(self, counts: list[int], lengths: list[int] = LENGTHS) -> AttentionMetadata:
        metadata = self._ops.new_metadata()
        metadata.assign(counts, lengths, PAGES)
        return metadata

    def _weights(self, *shape: int) -> NDArray[np.float32]:
        return torch.randn(shape, generator=self._generator).numpy() / 8

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._ops.device)


CHECKS: dict[str, tuple[Callable[[Problem], Tensor], tuple[Precision, ...]]] = {
    "cache write": (Problem.cache_write, ("fp32", "bf16")),
    "attention": (Problem.attention, ("fp32", "bf16")),
    "convolution": (Problem.convolution, ("fp32",)),
    "delta rule": (Problem.delta_rule, ("fp32",)),
    "experts": (Problem.experts, ("fp32", "bf16", "int8")),
}


def require_agreement(ops: TorchOps) -> None:
    """Raises a `RuntimeError` that names the first kernel that fails or gives other values."""
    reference = TorchOps(torch.device("cpu"))
    for name, (solve, precisions) in CHECKS.items():
        for precision in precisions:
            kernel, expected = f"the {name} kernel", solve(Problem(reference, precision))
            try:
                result = solve(Problem(ops, precision)).cpu()
            except Exception as error:  # Of Triton's compiler, its launcher or the driver.
                raise RuntimeError(f"{kernel} failed in {precision} ({one_line(error)})") from error
            if not result.isfinite().all():
                raise RuntimeError(f"{kernel} gave NaN or infinity in {precision}")
            gap = (result - expected).abs().max() / expected.abs().max()
            if gap > TOLERANCES[precision]:
                raise RuntimeError(f"{kernel} is {gap:.2%} off the torch op in {precision}")
