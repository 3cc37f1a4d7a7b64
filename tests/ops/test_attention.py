from itertools import pairwise

import pytest
import torch

from inlaid.ops import Heads, Matrix, Rotation
from tests.ops.helpers import TOLERANCE, error, layout_of, random_norm, scattered_pages

PRECISIONS = ["fp32", "bf16", "int16", "int8"]
# A cache of integers is held to the twin in fp32. Rounding to n levels within about 3 deviations
# errs by 1 / n for each of keys and values, and the softmax's weights are rounded as well.
ERRORS = TOLERANCE | {"int16": 4 / 8191, "int8": 2 / 127}


def cache_for(ops, heads, pages):
    is_known = heads.precision in ops.cache_precisions
    return ops.new_cache(heads if is_known else heads._replace(precision="fp32"), pages)


def random_qkv(rows, heads, group):
    width = heads.number * heads.size
    return torch.randn(rows, (group + 2) * width).split([group * width, width, width], dim=1)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("number", "size", "group"), [(3, 64, 3), (2, 72, 1), (1, 10, 7)])
@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ([1, 33, 299], {}),
        ([1, 33, 299], {"causal": False}),
        ([1, 1, 1], {}),
        ([1, 7, 70], {"window": 45}),
        ([1, 1, 1], {"window": 9}),
        ([1, 20, 50], {"extent": 40}),
        ([1, 33, 299], {"extent": 41, "causal": False}),
    ],
)
def test_attention_equals_its_twin(native, twin, precision, number, size, group, counts, options):
    heads, lengths = Heads(number, size, precision), [1, 33, 531]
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
        cache = cache_for(ops, heads, sum(map(len, pages)))
        ops.write_cache(None, k, v, cache, layout_of(ops, lengths, lengths, pages))
        layout = layout_of(ops, counts, lengths, pages)
        return ops.attend(q, cache, layout, scale=size**-0.5, **options)

    assert error(run(native), run(twin)) < ERRORS[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("size", [6, 72, 128])
def test_norms_and_rotary_equal_their_twin(native, twin, precision, size):
    heads, lengths = Heads(2, size, precision), [51, 5]
    q, k, v = random_qkv(56, heads, 2)
    angles = torch.rand(56, size // 2) * 7
    options = {
        "rotation": Rotation(angles.cos(), angles.sin()),
        "q_norm": random_norm(size),
        "k_norm": random_norm(size),
    }

    def run(ops):
        cache, layout = cache_for(ops, heads, 3), layout_of(ops, lengths, lengths, [[2, 0], [1]])
        turned = q.clone()
        ops.write_cache(turned, k, v, cache, layout, **options)
        return turned, ops.attend(turned, cache, layout, scale=size**-0.5)

    (our_q, ours), (their_q, theirs) = run(native), run(twin)
    assert error(our_q, their_q) < TOLERANCE["fp32"]
    assert error(ours, theirs) < ERRORS[precision]


@pytest.mark.parametrize(("number", "size", "group"), [(3, 64, 1), (2, 72, 1), (1, 9, 2)])
def test_a_compacted_cache_is_close_to_its_twin_on_dirty_pages(native, twin, number, size, group):
    heads, lengths = Heads(number, size, "bf16"), [1, 33, 531]
    pages = scattered_pages(lengths)
    q, k, v = random_qkv(sum(lengths), heads, group)
    # An offset that the keys share, and channels of very different sizes, must cost nothing.
    k, sizes = (k + 10 * torch.randn(number * size)).bfloat16().float(), torch.logspace(-3, 3, size)
    q, v = q.bfloat16().float(), v * sizes.repeat(number)

    def run(ops):
        cache, layout = ops.new_cache(heads, 20), layout_of(ops, lengths, lengths, pages)
        dirt = torch.full((640, number * size), torch.nan)
        ops.write_cache(None, dirt, dirt, cache, layout_of(ops, [640], [640], [range(20)]))
        ops.write_cache(None, k, v, cache, layout)
        cache = ops.compact(cache, layout_of(ops, [1, 1, 1], lengths, pages))
        mixed = ops.attend(q, cache, layout, scale=size**-0.5, causal=False)
        return mixed / sizes.repeat(number * group)

    # Queries, keys, weights and values are each rounded by up to 1% of their typical size.
    ours, theirs = run(native), run(twin)
    for rows in (slice(1), slice(1, 34), slice(34, None)):
        assert error(ours[rows], theirs[rows]) < 0.025


@pytest.mark.parametrize("precision", PRECISIONS)
def test_scores_equal_their_twin(native, twin, precision):
    heads, lengths = Heads(2, 24, precision), [300, 300]
    pages, (q, k, v) = scattered_pages(lengths), random_qkv(600, heads, 2)

    def run(ops):
        cache = cache_for(ops, heads, 20)
        ops.write_cache(None, k, v, cache, layout_of(ops, lengths, lengths, pages))
        return ops.scores(q[:60], cache, layout_of(ops, [1, 59], lengths, pages), 2, 300, 0.2)

    assert error(run(native), run(twin)) < ERRORS[precision]


def test_cross_attention_takes_more_queries_than_keys(native, twin):
    heads = Heads(2, 24, "fp32")
    q, k, v = random_qkv(100, heads, 1)

    def run(ops):
        cache, layout = ops.new_cache(heads, 1), layout_of(ops, [7], [7], [[0]])
        ops.write_cache(None, k[:7], v[:7], cache, layout)
        return ops.attend(q, cache, layout_of(ops, [100], [7], [[0]]), scale=0.2, causal=False)

    assert error(run(native), run(twin)) < TOLERANCE["fp32"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("window", [None, 100])
def test_any_chunking_gives_the_same_bits_on_dirty_pages(native, precision, window):
    heads, length = Heads(2, 40, precision), 600
    q, k, v = random_qkv(length, heads, 3)
    pages = scattered_pages([length])

    def run(cuts):
        cache = native.new_cache(heads, len(pages[0]))
        dirt = torch.full_like(k, torch.nan)
        native.write_cache(None, dirt, dirt, cache, layout_of(native, [length], [length], pages))
        for start, end in pairwise(cuts):
            layout = layout_of(native, [end - start], [end], pages)
            native.write_cache(None, k[start:end], v[start:end], cache, layout)
            yield native.attend(q[start:end], cache, layout, scale=0.15, window=window)

    whole = torch.cat(list(run([0, length])))
    pieces = torch.cat(list(run([0, 1, 2, 49, 255, 256, 257, 258, 515, 516, 599, length])))
    assert torch.equal(whole, pieces)


def test_a_recorded_step_follows_its_inputs(native):
    heads = Heads(2, 16, "bf16")
    qkv = native.pack(Matrix(96, 32, "int8"), [torch.randn(96, 32) / 6])
    x, layout = torch.empty(1, 32), native.new_metadata()

    def step(caches):
        hidden = x
        for cache in caches:
            q, k, v = native.linear(hidden, qkv).split(32, dim=1)
            native.write_cache(q, k, v, cache, layout)
            hidden = native.attend(q, cache, layout, scale=0.25)
        return hidden

    eager, recorded = ([native.new_cache(heads, 9) for _ in range(3)] for _ in range(2))
    replay = native.record(lambda: step(recorded))
    for length in range(1, 262):
        x.normal_()
        layout.assign([1], [length], [list(range(9))])
        assert torch.equal(replay(), step(eager))


def test_a_page_outside_the_cache_is_refused(native):
    heads = Heads(1, 8, "fp32")
    cache, x = native.new_cache(heads, 2), torch.zeros(1, 8)
    with pytest.raises(ValueError, match="outside the cache"):
        native.write_cache(None, x, x, cache, layout_of(native, [1], [1], [[2]]))
