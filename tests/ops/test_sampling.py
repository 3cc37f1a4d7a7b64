"""The sampling kernel, against its twin in numpy and against the distribution that it must draw."""

import math
from itertools import product

import numpy as np
import pytest

from inlaid.ops.sampling import NOT_FINITE, RULED_OUT, Draw, sample_row

FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 10**9},
    {"top_p": 0.0},
    {"top_p": 0.9},
    {"min_p": 0.1},
    {"min_p": 1.0},
    {"top_p": 0.95, "min_p": 0.02},
    {"top_k": 300, "top_p": 0.8, "min_p": 0.01},
]
SHAPES = ["peaked", "flat", "tied", "level", "holed"]
# The kernel's weights are right to a few parts in a million, and so are its sums.
SLACK = 1e-5


def logits_of(shape, count, random):
    normal = random.standard_normal(count).astype(np.float32)
    holed = np.where(normal < normal.max() - 2, -np.inf, normal)
    return dict(
        zip(SHAPES, (4 * normal, normal / 9, normal.round(), 0 * normal, holed), strict=True)
    )[shape]


def sampled(ops, logits, draws):
    return ops.sample(logits[None], [0] * len(draws), draws)


def adjustments(count, random):
    few = min(count, 50)
    return {
        "allowed": np.packbits(random.random(count) < 0.7, bitorder="little"),
        "repeated": random.choice(count + 9, few, replace=False).astype(np.int32),
        "repetition_penalty": 1.4,
        "shifted": random.integers(count + 9, size=few, dtype=np.int32),
        "shifts": random.normal(0, 3, few).astype(np.float32),
    }


def chances_of(logits, draw):
    """By the plain definition: sort everything, and apply each filter in turn."""
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order].astype(float) - logits.max()) / draw.temperature)
    weights[draw.top_k or len(weights) :] = 0
    weights[1:][weights.cumsum()[:-1] >= draw.top_p * weights.sum()] = 0
    weights[weights < draw.min_p] = 0
    return (weights / weights.sum())[order.argsort()]


def intervals_of(logits, draw):
    """For each token, the random numbers that pick it."""
    chances, ids = chances_of(logits, draw), np.arange(len(logits))
    order = np.argsort(-logits, kind="stable") if draw.top_k or draw.top_p < 1 else ids
    ends = chances[order].cumsum()[order.argsort()]
    return ends - chances, ends


@pytest.mark.parametrize("count", [1, 7, 1003, 20_011])
def test_a_random_number_picks_the_token_in_whose_share_it_lies(native, count):
    random = np.random.default_rng(count)
    for shape, filters in product(SHAPES, FILTERS):
        logits, draw = logits_of(shape, count, random), Draw(temperature=0.7, **filters)
        draws = [draw._replace(uniform=u) for u in (0, *random.random(4), 1 - 2**-53)]
        starts, ends = intervals_of(logits, draw)
        # Rounding may decide whether a nucleus holds the token at its edge.
        edges = np.clip([draw.top_p - SLACK, draw.top_p + SLACK], 0, 1)
        narrower, wider = (chances_of(logits, draw._replace(top_p=edge)) for edge in edges)
        slack = SLACK + np.abs(wider - narrower).sum()
        twins = [sample_row(logits, own) for own in draws]
        for own, (token, _) in zip(2 * draws, sampled(native, logits, draws) + twins, strict=True):
            assert wider[token] > 0, (shape, own)
            assert starts[token] - slack <= own.uniform <= ends[token] + slack, (shape, own)


@pytest.mark.parametrize("filters", FILTERS[::3] + FILTERS[5:6])
def test_draws_follow_the_distribution(native, filters):
    """By the Dvoretzky-Kiefer-Wolfowitz inequality, a right sampler fails one seed in a million."""
    random, count = np.random.default_rng(0), 5000
    logits, draw = logits_of("peaked", 600, random), Draw(temperature=3, **filters)
    results = sampled(native, logits, [draw._replace(uniform=u) for u in random.random(count)])
    seen = np.bincount([token for token, _ in results], minlength=len(logits)) / count
    chances = chances_of(logits, draw)
    assert not seen[chances == 0].any()
    gaps = (seen - chances)[np.argsort(-logits)].cumsum()
    assert np.abs(gaps).max() < math.sqrt(math.log(2 / 1e-6) / (2 * count))


@pytest.mark.parametrize("count", [5, 100, 4099])
def test_masks_penalties_and_logprobs_match_the_twin(native, count):
    random = np.random.default_rng(count)
    for shape, listed, temperature in product(SHAPES, [None, 0, 20, 10**6], [0, 0.5]):
        logits, changes = logits_of(shape, count, random), adjustments(count, random)
        before = logits.copy()
        draw = Draw(**changes, temperature=temperature, top_k=5, uniform=0.71, top_logprobs=listed)
        (ours,), twin = sampled(native, logits, [draw]), sample_row(logits, draw)
        assert ours.token == twin.token
        assert list(ours.logprobs or ()) == list(twin.logprobs or ())
        if twin.logprobs:
            values = [list(result.logprobs.values()) for result in (ours, twin)]
            np.testing.assert_allclose(*values, atol=SLACK)
        np.testing.assert_array_equal(logits, before)


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.9}])
def test_extreme_scores_fail_only_their_own_row(native, filters):
    logits = np.zeros((7, 300), np.float32)
    logits[0, 299], logits[1, 17], logits[2] = np.nan, np.inf, -np.inf
    logits[4, 5], logits[5], logits[5, 8], logits[6, 9] = 3e38, -3e38, 3e38, 1e-3
    draws = [Draw(temperature=1e6, uniform=0.99, top_logprobs=2, **filters)] * 7
    draws[3] = draws[3]._replace(allowed=np.zeros(38, np.uint8))
    draws[6] = draws[6]._replace(temperature=2e-6)
    expected = [NOT_FINITE, NOT_FINITE, NOT_FINITE, RULED_OUT, 5, 8, 9]
    assert [token for token, _ in native.sample(logits, range(7), draws)] == expected
    assert [sample_row(*pair).token for pair in zip(logits, draws, strict=True)] == expected


def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(native):
    random = np.random.default_rng(0)
    logits = np.stack([logits_of(SHAPES[i % 2], 3001, random) for i in range(len(FILTERS))])
    draws = [
        Draw(**adjustments(3001, random), temperature=1, **own, uniform=0.4, top_logprobs=3)
        for own in FILTERS
    ]
    alone = type(native)(native.name, threads=1)
    expected = [sampled(alone, row, [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    assert native.sample(logits, range(len(draws)), draws) == expected


@pytest.mark.parametrize(
    ("row", "draw"),
    [
        (1, Draw()),
        (0, Draw(allowed=np.ones(1, np.uint8))),
        (0, Draw(shifted=np.ones(1, np.int32))),
        (0, Draw(temperature=math.nan)),
        (0, Draw(temperature=1, uniform=-0.1)),
    ],
)
def test_a_malformed_draw_is_refused(native, row, draw):
    with pytest.raises(ValueError, match=r"draw|mask|shift"):
        native.sample(np.zeros((1, 9), np.float32), [row], [draw])
