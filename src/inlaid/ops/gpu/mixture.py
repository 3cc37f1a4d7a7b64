# mypy: disable-error-code="import, no-untyped-def, no-untyped-call, untyped-decorator"
"""Experts: routing, a sort of the pairs of row and expert, and products over weights where they
lie. The host never learns what was chosen, so grids are sized for the worst case."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inlaid.ops.gpu.launch import block, launch
from inlaid.ops.portable import Packed
from inlaid.ops.rounding import WIDE_ROTATION, quantize
from inlaid.ops.transfer import upload
from inlaid.ops.types import Experts, Matrix

ROUTED_ROWS = tl.constexpr(16)
OUTPUTS = tl.constexpr(64)
DEPTH_BYTES = 128  # Of each row of a tile, in one turn of the product's loop.


class Routes(NamedTuple):
    """The router's choices, as pairs of a row and an expert. Pairs are numbered row by row."""

    shares: Tensor  # [rows, experts of a row]
    order: Tensor  # The pairs, sorted by expert.
    bounds: Tensor  # [experts + 1]: where each expert's begin in `order`.


def route(logits: Tensor, experts: Experts[Tensor]) -> Routes:
    (rows, count), taken = logits.shape, experts.chosen + experts.shared
    choices = logits.new_empty(rows, taken, dtype=torch.int32)
    shares = logits.new_empty(rows, taken)
    scores = logits.sigmoid() if experts.scores == "sigmoid" else logits.softmax(1)
    launch(
        _choose,
        (triton.cdiv(rows, ROUTED_ROWS.value),),
        *(scores.contiguous(), experts.bias, choices, shares, rows, experts.scale),
        ROUTED=count - experts.shared,
        CHOSEN=experts.chosen,
        SHARED=experts.shared,
        EXPERTS=block(count),
    )
    ranked, order = choices.flatten().sort()
    numbers = torch.arange(count + 1, dtype=torch.int32, device=logits.device)
    return Routes(shares, order, torch.searchsorted(ranked, numbers, out_int32=True))


class Bank:
    """One matrix of every expert, known to the kernel by its address."""

    @staticmethod
    def takes(matrices: Sequence[Matrix]) -> bool:
        return all(
            type(matrix.packed) is Packed
            and isinstance(matrix.packed.weight, Tensor)
            and matrix.packed.bias is None
            and matrix.packed.weight.is_contiguous()
            and matrix.packed.weight.data_ptr() % 16 == 0
            and matrix.precision == matrices[0].precision
            for matrix in matrices
        )

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._packed = [matrix.packed for matrix in matrices]
        addresses = [
            (weight.data_ptr(), 0 if scales is None else scales.data_ptr())
            for weight, scales, _ in self._packed
        ]
        self._addresses = upload(addresses, self._packed[0].weight.device)

    def multiply(self, x: Tensor, routes: Routes) -> Tensor:
        """A row for each pair. `x` has one for each pair, or for each row that was routed."""
        weight, count, pairs = self._packed[0].weight, len(self._packed), len(routes.order)
        outputs, inputs = weight.shape
        out = x.new_empty(pairs, outputs)
        is_int8 = weight.dtype == torch.int8
        x, scales = quantize(x, rotation=WIDE_ROTATION) if is_int8 else (x.to(weight.dtype), None)
        tile = block(pairs // count, most=64)
        tiles = min(pairs, pairs // tile + count)  # Each expert may end in a partial one.
        launch(
            _multiply,
            (tiles, triton.cdiv(outputs, OUTPUTS.value)),
            *(x.contiguous(), scales, self._addresses, routes.order, routes.bounds, out),
            COUNT=count,
            HEIGHT=outputs,
            WIDTH=inputs,
            PAIRS_PER_ROW=pairs // len(x),
            EXPERTS=block(count),
            PAIRS=tile,
            DEPTH=DEPTH_BYTES // weight.element_size(),
        )
        return out


@triton.jit(do_not_specialize=["count"])
def _choose(
    all_scores,
    bias,
    choices,
    shares,
    count,
    scale,
    ROUTED: tl.constexpr,
    CHOSEN: tl.constexpr,
    SHARED: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    rows = tl.program_id(0) * ROUTED_ROWS + tl.arange(0, ROUTED_ROWS)[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    real = (rows < count) & (experts < ROUTED + SHARED)
    scores = tl.load(all_scores + rows * (ROUTED + SHARED) + experts, real, other=0)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, experts < ROUTED, other=0)
    # A row of NaN must still choose experts that exist, and each only once.
    ranks = tl.where(experts < ROUTED, tl.where(ranks > -1e30, ranks, -1e30), -float("inf"))

    taken = real & (experts >= ROUTED)
    for _ in range(CHOSEN):
        best = experts == tl.argmax(ranks, 1)[:, None]
        taken |= real & best
        ranks = tl.where(best, -float("inf"), ranks)

    total = tl.maximum(tl.sum(tl.where(taken, scores, 0), 1), 1e-12)[:, None]
    pairs = rows * (CHOSEN + SHARED) + tl.cumsum(taken.to(tl.int32), 1) - 1
    tl.store(choices + pairs, experts, taken)
    tl.store(shares + pairs, scores * (scale / total), taken)


@triton.jit
def _multiply(
    x,
    x_scales,
    addresses,
    order,
    bounds,
    out,
    COUNT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each expert's pairs fill whole tiles, which are numbered through all experts."""
    experts = tl.arange(0, EXPERTS)
    begins = tl.load(bounds + experts, experts < COUNT, other=0)
    ends = tl.load(bounds + experts + 1, experts < COUNT, other=0)
    tiles = (ends - begins + PAIRS - 1) // PAIRS
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= COUNT:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0), 0)
    places = tl.load(bounds + expert) + tile * PAIRS + tl.arange(0, PAIRS)[:, None]
    live = places < tl.load(bounds + expert + 1)
    pairs = tl.load(order + places, live, other=0)
    rows = pairs // PAIRS_PER_ROW

    weight = tl.multiple_of(tl.load(addresses + 2 * expert).to(x.dtype), 16)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    inside = outputs < HEIGHT
    y = tl.full([PAIRS, OUTPUTS], 0, tl.float32 if x_scales is None else tl.int32)
    for offset in range(0, WIDTH, DEPTH):
        inputs = offset + tl.arange(0, DEPTH)
        a = tl.load(x + rows * WIDTH + inputs[None, :], live & (inputs[None, :] < WIDTH), 0)
        b = tl.load(
            weight + outputs * WIDTH + inputs[:, None], inside & (inputs[:, None] < WIDTH), 0
        )
        y = tl.dot(a, b, y, input_precision="ieee", out_dtype=y.dtype)
    if x_scales is not None:
        scales = tl.load(addresses + 2 * expert + 1).to(x_scales.dtype)
        y = y.to(tl.float32) * tl.load(x_scales + rows) * tl.load(scales + outputs, inside, 0)
    tl.store(out + pairs * HEIGHT + outputs, y, live & inside)
