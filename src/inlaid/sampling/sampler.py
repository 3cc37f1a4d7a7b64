"""Chooses one request's tokens. It has its own random stream, so a seed holds in any batch."""

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import InlaidError, InputError
from inlaid.sampling.params import SamplingParams

Logits = NDArray[np.float32]

# A nucleus is looked for among this many tokens before the whole vocabulary is sorted.
LIKELY_NUCLEUS = 512


class Sampler:
    def __init__(
        self,
        sampling: SamplingParams,
        prompt_ids: Iterable[int],
        eos_ids: Collection[int],
        choice: int = 0,
    ) -> None:
        self._sampling = sampling
        self._eos_ids = list(eos_ids)
        seed = None if sampling.seed is None else [sampling.seed % 2**64, choice]
        self._random = np.random.default_rng(seed)
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._generated = 0
        penalties = (
            sampling.repetition_penalty - 1,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        self._adjusts = any(penalties) or bool(sampling.logit_bias)

    def __call__(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        scores = self._adjust(logits)
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        token = int(scores.argmax())  # Or the first NaN.
        if not np.isfinite(scores[token]):
            if np.isfinite(logits).all():
                raise InputError("logit_bias, min_tokens and the schema rule out every token")
            raise InlaidError("the model's scores are not finite; try precision='fp32'")
        if self._sampling.temperature > 1e-6:
            token = self._draw((scores - scores[token]) / np.float32(self._sampling.temperature))
        self._seen.add(token)
        self._counts[token] += 1
        self._generated += 1
        return token

    def _adjust(self, logits: Logits) -> Logits:
        sampling = self._sampling
        if not self._adjusts and self._generated >= sampling.min_tokens:
            return logits
        scores = logits.copy()
        if (penalty := sampling.repetition_penalty) != 1:
            seen = [token for token in self._seen if token < len(scores)]
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[list(self._counts)] -= (
                sampling.presence_penalty + sampling.frequency_penalty * counts
            )
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += np.fromiter(
                sampling.logit_bias.values(), np.float32
            )
        if self._generated < sampling.min_tokens:
            scores[self._eos_ids] = -np.inf
        return scores

    def _draw(self, scores: Logits) -> int:
        """Samples from scores whose best is 0, after top-k, top-p and min-p, in that order."""
        sampling, weights = self._sampling, np.exp(scores)
        tokens = None  # All of them.
        if sampling.top_k > 0:
            tokens = likeliest(weights, sampling.top_k)
        if sampling.top_p < 1:
            mass = sampling.top_p * (weights if tokens is None else weights[tokens]).sum(
                dtype=float
            )
            if tokens is None:
                tokens = likeliest(weights, LIKELY_NUCLEUS)
                if weights[tokens].sum(dtype=float) < mass:
                    tokens = likeliest(weights, len(weights))
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(dtype=float), mass) + 1]
        if tokens is not None:
            weights = weights[tokens]
        if sampling.min_p:
            weights = np.where(weights >= sampling.min_p, weights, 0)
        totals = weights.cumsum(dtype=float)
        choice = np.searchsorted(totals, self._random.random() * totals[-1], side="right")
        return int(choice if tokens is None else tokens[choice])


def likeliest(scores: Logits, count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest scores, highest first."""
    count = min(count, len(scores))
    best = np.argpartition(scores, -count)[len(scores) - count :]
    return best[np.argsort(-scores[best], kind="stable")]


def top_logprobs(logits: Logits, count: int, chosen: int) -> dict[int, float]:
    shifted = logits - logits.max()
    tokens = [*likeliest(logits, count).tolist(), chosen]
    logprobs = shifted[tokens] - np.log(np.exp(shifted).sum(dtype=float))
    return dict(zip(tokens, logprobs.tolist(), strict=True))
