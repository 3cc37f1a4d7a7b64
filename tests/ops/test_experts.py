from itertools import pairwise

import pytest
import torch

from inlaid.ops import Experts, Matrix
from tests.ops.helpers import (
    TOLERANCE,
    error,
    layout_of,
    random_norm,
    scattered_pages,
    without_near_ties,
)

WIDTH, HIDDEN, COUNT = 75, 41, 9
RULES = {
    "softmax": {"chosen": 3},
    "biased": {"chosen": 1, "bias": torch.linspace(-0.2, 0.2, COUNT), "scale": 0.2},
    "sigmoid": {"chosen": 2, "scores": "sigmoid", "shared": 2, "bias": torch.linspace(0.3, 0, 7)},
}


def experts_for(backends, precision, rule):
    ups, downs = torch.randn(COUNT, 2 * HIDDEN, WIDTH) / 8, torch.randn(COUNT, WIDTH, HIDDEN) / 6
    ups, downs = (without_near_ties(weights, precision) for weights in (ups, downs))
    return [
        Experts(
            up=[ops.pack(Matrix(HIDDEN, WIDTH, precision, gated=True), [w]) for w in ups],
            down=[ops.pack(Matrix(WIDTH, HIDDEN, precision), [w]) for w in downs],
            **RULES[rule],
        )
        for ops in backends
    ]


@pytest.mark.parametrize("precision", list(TOLERANCE))
@pytest.mark.parametrize(("rule", "rows"), [("softmax", 1), ("biased", 13), ("sigmoid", 205)])
def test_experts_equal_their_twin(native, twin, precision, rule, rows):
    ours, theirs = experts_for((native, twin), precision, rule)
    x, logits = torch.randn(rows, WIDTH), torch.randn(rows, COUNT)
    fused = {"norm": random_norm(WIDTH), "residual": x}
    expected = twin.experts(x, logits, theirs, **fused)
    assert error(native.experts(x, logits, ours, **fused), expected) < TOLERANCE[precision]


def test_a_row_does_not_depend_on_its_batch_even_beside_nan(native):
    (experts,) = experts_for([native], "int8", "sigmoid")
    x, logits = torch.randn(120, WIDTH), torch.randn(120, COUNT)
    x[0], logits[0] = torch.nan, torch.nan
    together = native.experts(x, logits, experts)
    assert together[0].isnan().all()
    for rows in (slice(1, 2), slice(2, 9), slice(9, 120)):
        assert torch.equal(together[rows], native.experts(x[rows], logits[rows], experts))


@pytest.mark.parametrize("rows", [1, 5, 230])
def test_experts_do_not_depend_on_the_threads(native, rows):
    (experts,) = experts_for([native], "int8", "sigmoid")
    x, logits = torch.randn(rows, WIDTH), torch.randn(rows, COUNT)
    alone, *others = (type(native)(native.name, n).experts(x, logits, experts) for n in (1, 7, 64))
    assert all(torch.equal(alone, other) for other in others)


@pytest.mark.parametrize("taps", [2, 4])
def test_convolution_goes_on_from_its_state(native, twin, taps):
    x, weights, pages = torch.randn(150, 21), torch.randn(taps, 21), scattered_pages([150, 3])
    padded = torch.nn.functional.pad(x.T, (taps - 1, 0))
    expected = 2 * x + torch.conv1d(padded, weights.T[:, None], groups=21).T
    for ops in (native, twin):
        state = ops.new_state(6, taps, 21).fill_(torch.nan)
        # The last piece starts again from the end of a full page, as after a prefix hit.
        for start, end in [*pairwise([0, 1, 2, 31, 33, 34, 97, 98, 150]), (64, 70)]:
            rows = torch.cat([x[start:end], x[:3]])
            layout = layout_of(ops, [end - start, 3], [end, 3], pages)
            ours = ops.convolve(rows, weights, state, layout, residual=rows)
            assert error(ours, torch.cat([expected[start:end], expected[:3]])) < TOLERANCE["fp32"]
