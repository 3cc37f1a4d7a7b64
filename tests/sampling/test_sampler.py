import numpy as np
import pytest
import torch
from transformers import generation

from inlaid import InlaidError
from inlaid.sampling.params import read_sampling
from inlaid.sampling.sampler import Sampler

LOGITS = np.array([2.0, 1.5, 1.0, 0.2, -0.5, -1.0, -3.0], np.float32)


def sampler_with(prompt=(), vocab=7, **keywords):
    return Sampler(read_sampling(keywords, {}, vocab), prompt, eos_ids={0})


def draws(count, **keywords):
    sampler = sampler_with(**keywords)
    return [sampler(LOGITS) for _ in range(count)]


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 3}, {"top_p": 0.8}, {"min_p": 0.2}, {"top_k": 4, "top_p": 0.85, "min_p": 0.1}],
)
def test_draws_follow_the_references_distribution(filters):
    warpers = {
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    scores = torch.from_numpy(LOGITS)[None] / 1.3
    for name, value in filters.items():
        scores = warpers[name](value)(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    seen = np.bincount(draws(8000, temperature=1.3, seed=1, **filters), minlength=7) / 8000
    assert (seen > 0).tolist() == (expected > 0).tolist()
    assert np.abs(seen - expected).max() < 0.02


def test_a_wide_nucleus_is_not_cut_short():
    logits = np.linspace(0, -0.001, 4000, dtype=np.float32)
    sampler = sampler_with(vocab=4000, temperature=1, top_p=0.5, seed=0)
    assert 1900 < max(sampler(logits) for _ in range(200)) < 2010


def test_a_seed_repeats_and_another_differs():
    first, again, other = (draws(30, temperature=1, seed=seed) for seed in (-3, -3, 4))
    assert first == again != other


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"temperature": 1, "top_p": 0}, [0, 0, 0, 0]),
        ({"min_tokens": 2}, [1, 1, 0, 0]),
        ({"logit_bias": {"6": 100}}, [6, 6, 6, 6]),
        ({"presence_penalty": 1.2}, [0, 1, 2, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 1, 0]),
        ({"repetition_penalty": 3, "prompt": [0]}, [1, 2, 0, 0]),
    ],
)
def test_adjustments(keywords, expected):
    assert draws(4, **keywords) == expected


def test_scores_that_are_not_finite_are_an_error():
    with pytest.raises(InlaidError, match="not finite"):
        sampler_with()(np.array([1, np.nan], np.float32))


def test_unset_keywords_come_from_the_checkpoint():
    config = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert read_sampling({}, config, 9).temperature == 0
    read = read_sampling({"top_k": 5, "temperature": None}, config | {"do_sample": True}, 9)
    assert (read.temperature, read.top_k, read.repetition_penalty) == (0.6, 5, 1.1)


@pytest.mark.parametrize(
    "keywords",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 1.1},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop": 3},
        {"logit_bias": {7: 1}},
        {"logit_bias": {1: float("inf")}},
        {"min_tokens": 5, "max_tokens": 4},
        {"tempreature": 1},
    ],
)
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(InlaidError, match=next(iter(keywords))):
        read_sampling(keywords, {}, 7)
