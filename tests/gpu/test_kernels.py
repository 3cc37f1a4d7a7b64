"""Each kernel against the torch op on the CPU, on ragged shapes."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.utils._pytree import tree_map

from inlaid.ops import CONTINUED, FRESH, PAGE_TOKENS, Experts, Heads, Matrix, Norm, Rotation
from inlaid.ops.portable import TorchOps
from tests.ops.helpers import TOLERANCE, error, layout_of, random_norm, scattered_pages
from tests.ops.test_attention import random_qkv
from tests.ops.test_delta_rule import rule_and_inputs
from tests.ops.test_experts import COUNT, RULES, WIDTH

twin = TorchOps(torch.device("cpu"))


def on(ops, values):
    def moved(value):
        if isinstance(value, Norm):
            return replace(value, weight=moved(value.weight), bias=moved(value.bias))
        return value.to(ops.device) if isinstance(value, torch.Tensor) else value

    return tree_map(moved, values)


def dirty_cache(ops, heads, pages):
    cache = ops.new_cache(heads, pages)
    cache.packed.fill_(torch.nan)
    return cache


@pytest.mark.parametrize(
    ("precision", "number", "size", "group"), [("fp32", 2, 11, 3), ("bf16", 1, 72, 2)]
)
@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ([1, 33, 70], {}),
        ([40, 5, 1], {"causal": False}),  # More rows than keys, as in cross-attention.
        ([1, 1, 1], {}),
        ([1, 7, 50], {"window": 45}),
        ([1, 3, 5], {"window": 9, "extent": 9}),
        ([1, 20, 30], {"extent": 40}),
        ([1, 33, 30], {"extent": 21, "causal": False}),
    ],
)
def test_attention(gpu, monkeypatch, precision, number, size, group, counts, options):
    monkeypatch.setattr("inlaid.ops.gpu.attention.MOST_SPLITS", 2)  # So that each has some blocks.
    heads, lengths = Heads(number, size, precision), [1, 33, 171]
    pages = scattered_pages(lengths)
    _, k, v = random_qkv(sum(lengths), heads, group)
    q, _, _ = random_qkv(sum(counts), heads, group)
    options = dict(options)
    if extent := options.pop("extent", None):
        rows = len(q) if options.get("causal", True) else 1
        options["bias"] = torch.randn(rows, number * group * extent).bfloat16().float()
        if rows > 1:
            options["gain"] = 2.0 ** torch.randint(-1, 2, (rows, 1))

    def run(ops):
        cache = dirty_cache(ops, heads, sum(map(len, pages)))
        ops.write_cache(None, *on(ops, (k, v)), cache, layout_of(ops, lengths, lengths, pages))
        if "window" in options:  # Pages behind it are given away.
            behind = (lengths[-1] - counts[-1] - options["window"] + 1) // PAGE_TOKENS
            cache.packed.unflatten(1, (-1, PAGE_TOKENS))[:, pages[-1][:behind]] = torch.nan
        layout = layout_of(ops, counts, lengths, pages)
        return ops.attend(on(ops, q), cache, layout, scale=size**-0.5, **on(ops, options)).cpu()

    assert error(run(gpu), run(twin)) < TOLERANCE[precision]


def test_scores(gpu):
    heads, pages = Heads(2, 11, "fp32"), [[2, 0]]
    q, k, v = random_qkv(40, heads, 1)

    def run(ops):
        cache, layout = dirty_cache(ops, heads, 3), layout_of(ops, [40], [40], pages)
        ops.write_cache(None, *on(ops, (k, v)), cache, layout)
        return ops.scores(on(ops, q), cache, layout, 1, 40, 0.3).cpu()

    assert error(run(gpu), 0.3 * q[:, 11:] @ k[:, 11:].T) < TOLERANCE["fp32"]


@pytest.mark.parametrize(("precision", "size"), [("fp32", 6), ("fp32", 72), ("bf16", 128)])
def test_cache_writes_touch_only_their_slots(gpu, precision, size):
    heads = Heads(2, size, precision)
    fused, angles = torch.randn(71, 8 * size), torch.rand(71, size // 2) * 7
    options = {
        "rotation": Rotation(angles.cos(), angles.sin()),
        "q_norm": random_norm(size),
        "k_norm": random_norm(size, centered=True),
    }

    def run(ops):
        cache, layout = (
            dirty_cache(ops, heads, 5),
            layout_of(ops, [66, 5], [90, 5], [[2, 0, 4], [1]]),
        )
        q, k, v = on(ops, fused.clone()).split([4 * size, 2 * size, 2 * size], dim=1)
        ops.write_cache(q, k, v, cache, layout, **on(ops, options))
        return q.cpu(), cache.packed.float().cpu()

    (our_q, ours), (their_q, theirs) = run(gpu), run(twin)
    assert error(our_q, their_q) < TOLERANCE["fp32"]
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert error(ours.nan_to_num(), theirs.nan_to_num()) < TOLERANCE[precision]


@pytest.mark.parametrize("taps", [2, 4])
def test_convolution_goes_on_from_its_state(gpu, taps):
    x, weights, pages = torch.randn(100, 131), torch.randn(taps, 131), scattered_pages([100, 3])

    def run(ops):
        state = ops.new_state(5, taps, 131).fill_(torch.nan)
        # The last piece starts again from the end of a full page, as after a prefix hit.
        for start, end in [*pairwise([0, 1, 2, 31, 33, 97, 100]), (64, 70)]:
            rows = on(ops, torch.cat([x[start:end], x[:3]]))
            layout = layout_of(ops, [end - start, 3], [end, 3], pages)
            yield ops.convolve(rows, on(ops, weights), state, layout, residual=rows).cpu()

    for ours, theirs in zip(run(gpu), run(twin), strict=True):
        assert error(ours, theirs) < TOLERANCE["fp32"]


@pytest.mark.parametrize("shape", [(2, 4, 13, 35, 4), (1, 1, 128, 64, 2), (1, 1, 520, 5, 5)])
def test_the_delta_rule_reads_and_fills_only_its_slots(gpu, shape):
    rule, x, gates = rule_and_inputs(8, *shape)
    steps = [
        [(FRESH, -1), (CONTINUED, 0), *[(CONTINUED, -1)] * 2, (CONTINUED, 1), (FRESH, 2)],
        [(2, 3), (0, -1), (CONTINUED, 4), (FRESH, -1), (0, -1), (1, -1)],
    ]

    def run(ops):
        filters, rates, norm = on(ops, (rule.filters, rule.rates, rule.norm))
        own = replace(rule, filters=filters, rates=rates, norm=norm)
        state = ops.new_slots(6, rule.state_floats).fill_(torch.nan)
        for rows, slots in zip((slice(6), slice(2, 8)), steps, strict=True):
            given = on(ops, (x[rows], gates[rows], own, state, torch.tensor(slots)))
            yield ops.delta_rule(*given).cpu()
        yield state.cpu()

    for ours, theirs in zip(run(gpu), run(twin), strict=True):
        assert torch.equal(ours.isnan(), theirs.isnan())
        assert error(ours.nan_to_num(), theirs.nan_to_num()) < TOLERANCE["fp32"]


def random_experts(ops, precision, rule, biased=False):
    torch.manual_seed(1)

    def side(outputs, inputs, gated):
        shape, rows = Matrix(outputs, inputs, precision, gated), outputs * (1 + gated)
        return [
            ops.pack(shape, [torch.randn(rows, inputs) / 8], torch.randn(rows) if biased else None)
            for _ in range(COUNT)
        ]

    return Experts(side(41, WIDTH, True), side(WIDTH, 41, False), **on(ops, RULES[rule]))


def mixed(ops, x, logits, *kind, norm=None):
    x, logits, norm = on(ops, (x, logits, norm))
    return ops.experts(x, logits, random_experts(ops, *kind), norm=norm, residual=x).cpu()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(("rule", "rows"), [("softmax", 1), ("biased", 13), ("sigmoid", 37)])
def test_experts(gpu, precision, rule, rows):
    given = torch.randn(rows, WIDTH), torch.randn(rows, COUNT), precision, rule
    norm = random_norm(WIDTH)
    ours, theirs = (mixed(ops, *given, norm=norm) for ops in (gpu, twin))
    assert error(ours, theirs) < TOLERANCE[precision]
    assert not gpu._waits


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_of_nan_harms_no_other(gpu):
    x, logits = torch.randn(5, WIDTH), torch.randn(5, COUNT)
    x[0], logits[0] = torch.nan, torch.nan
    ours = mixed(gpu, x, logits, "fp32", "sigmoid")
    assert ours[0].isnan().all()
    assert error(ours[1:], mixed(twin, x[1:], logits[1:], "fp32", "sigmoid")) < TOLERANCE["fp32"]


@pytest.mark.parametrize(("precision", "biased"), [("fp32", True), ("int4", False)])
def test_experts_that_the_kernel_cannot_read_are_never_captured(gpu, precision, biased):
    given = torch.randn(3, WIDTH), torch.randn(3, COUNT), precision, "softmax", biased
    replay, expected = gpu.record(lambda: mixed(gpu, *given)), mixed(twin, *given)
    for _ in range(6):
        assert error(replay(), expected) < TOLERANCE[precision]
