"""A quantized head's likeliest tokens are scored again from its unquantized rows."""

import pytest
import torch

from inlaid.ops import ExactRows, Matrix
from tests.ops.helpers import random_norm

LEAST_CHANCE, FEWEST, MOST = 1e-4, 24, 1024


def head_of(ops, tokens, width, spread):
    """An int4 head whose logits have the deviation `spread`, its norm, and its exact rows."""
    exact = ExactRows(torch.randn(tokens, width).bfloat16(), spread / width**0.5)
    head = ops.pack(Matrix(tokens, width, "int4"), [exact.table.float() * exact.scale])
    return head, random_norm(width), exact


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "spread"),
    [(5, 3, 1), (5003, 67, 12), (5003, 64, 4), (5003, 100, 0.1), (40_000, 16, 0.1)],
)
def test_the_likely_tokens_become_exact_and_no_others(native, tokens, width, spread, adapted):
    head, norm, exact = head_of(native, tokens, width, spread)
    x, a, b = torch.randn(3, width), torch.randn(2, width) / width, torch.randn(tokens, 2)
    head.updates["own"] = [native.pack(Matrix(*m.shape, "fp32"), [m]) for m in (a, b)]
    with native.adapting({"own": None} if adapted else {}):
        coarse, logits = native.logits(x, head, norm), native.logits(x, head, norm, exact)

    weights = exact.scale * exact.table.float() + adapted * b @ a
    expected = native.norm(x, norm) @ weights.T
    chances = coarse.double().softmax(1)
    fewest, most = (
        (chances >= LEAST_CHANCE * slack).sum(1, keepdim=True).clamp(FEWEST, MOST)
        for slack in (1.0001, 0.9999)
    )
    ranks = coarse.argsort(dim=1, descending=True, stable=True).argsort(1)
    inside, outside = ranks < fewest, ranks >= most
    assert (coarse - expected)[inside].abs().max() > 1e-3
    torch.testing.assert_close(logits[inside], expected[inside], atol=1e-4, rtol=0)
    assert torch.equal(logits[outside], coarse[outside])


def test_a_row_is_rescored_alike_in_any_batch(native):
    head, x = head_of(native, 3001, 72, 3), torch.randn(7, 72)
    alone = [native.logits(row, *head) for row in x.split(1)]
    assert torch.equal(torch.cat(alone), native.logits(x, *head))


def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(native):
    head, x = head_of(native, 500, 8, 3), torch.randn(2, 8)
    x[0, 7] = torch.nan
    logits = native.logits(x, *head)
    assert logits[0].isnan().all()
    assert torch.equal(logits[1:], native.logits(x[1:], *head))


def test_a_table_of_another_size_is_refused(native):
    head, norm, exact = head_of(native, 50, 8, 3)
    with pytest.raises(ValueError, match="shape"):
        native.logits(torch.randn(1, 8), head, norm, exact._replace(table=exact.table[:49]))
