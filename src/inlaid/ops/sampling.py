"""What `Ops.sample` takes and gives, and its definition in numpy, which the kernel is held to."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

# What a row gives in place of a token. csrc/sampling.h has the same numbers.
RULED_OUT, NOT_FINITE = -1, -2
# A nucleus is looked for among this many tokens before the whole vocabulary is sorted.
LIKELY_NUCLEUS = 512


class Draw(NamedTuple):
    """How to choose a token from one row of logits. The fields apply in their order."""

    allowed: NDArray[np.uint8] | None = None  # Token i is bit i % 8 of byte i // 8.
    repeated: NDArray[np.int32] | None = None  # Distinct tokens, under the repetition penalty.
    repetition_penalty: float = 1.0
    shifted: NDArray[np.int32] | None = None  # Tokens that `shifts` are added to. They may recur.
    shifts: NDArray[np.float32] | None = None
    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # In [0, 1). It picks by cumulative probability: from the likeliest token down if top-k or top-p
    # is on, and otherwise by id. Of tokens with equal scores, the lower id counts as likelier.
    uniform: float = 0.0
    top_logprobs: int | None = None  # These come from the logits, whatever the other fields say.


class Sampled(NamedTuple):
    token: int  # Or RULED_OUT, or NOT_FINITE.
    logprobs: dict[int, float] | None = None  # The likeliest tokens in order, then the chosen one.


@np.errstate(over="ignore", invalid="ignore")
def sample_row(logits: Logits, draw: Draw) -> Sampled:
    scores = adjusted(logits, draw)
    token = int(scores.argmax())  # Or the first NaN.
    if not np.isfinite(scores[token]):
        return Sampled(RULED_OUT if np.isfinite(logits).all() else NOT_FINITE)
    if draw.temperature:
        token = _pick(scores, scores[token], draw)
    if draw.top_logprobs is None:
        return Sampled(token)
    if not np.isfinite(logits.max()):
        return Sampled(NOT_FINITE)
    return Sampled(token, top_logprobs(logits, draw.top_logprobs, token))


def adjusted(logits: Logits, draw: Draw) -> Logits:
    """The scores after the mask, the penalties and the bias. Ids past the end are ignored."""
    if draw.allowed is None and draw.repeated is None and draw.shifted is None:
        return logits
    scores = logits.copy()
    if draw.allowed is not None:
        scores[np.unpackbits(draw.allowed, count=len(scores), bitorder="little") == 0] = -np.inf
    if draw.repeated is not None:
        tokens = draw.repeated[draw.repeated < len(scores)]
        penalty = np.float32(draw.repetition_penalty)
        own = scores[tokens]
        scores[tokens] = np.where(own > 0, own / penalty, own * penalty)
    if draw.shifted is not None and draw.shifts is not None:
        known = draw.shifted < len(scores)
        np.add.at(scores, draw.shifted[known], draw.shifts[known])
    return scores


def likeliest(scores: Logits, count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest scores, highest first."""
    count = min(count, len(scores))
    if not count:
        return np.empty(0, np.intp)
    best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return best[np.argsort(-scores[best], kind="stable")][:count]


def top_logprobs(logits: Logits, count: int, chosen: int) -> dict[int, float]:
    shifted = logits - logits.max()
    tokens = [*likeliest(logits, count).tolist(), chosen]
    logprobs = shifted[tokens] - np.log(np.exp(shifted).sum(dtype=float))
    return dict(zip(tokens, logprobs.tolist(), strict=True))


def _pick(scores: Logits, top: np.float32, draw: Draw) -> int:
    weights = np.exp((scores - top) / np.float32(draw.temperature))
    tokens = likeliest(scores, draw.top_k) if draw.top_k else None
    if draw.top_p < 1:
        mass = draw.top_p * (weights if tokens is None else weights[tokens]).sum(dtype=float)
        if tokens is None:
            tokens = likeliest(scores, LIKELY_NUCLEUS)
            if weights[tokens].sum(dtype=float) < mass:
                tokens = likeliest(scores, len(scores))
        tokens = tokens[: np.searchsorted(weights[tokens].cumsum(dtype=float), mass) + 1]
    if tokens is not None:
        weights = weights[tokens]
    if draw.min_p:
        weights = np.where(weights >= draw.min_p, weights, 0)
    totals = weights.cumsum(dtype=float)
    choice = np.searchsorted(totals, draw.uniform * totals[-1], side="right")
    return int(choice if tokens is None else tokens[choice])
