"""One request's state for sampling. It has its own random stream, so a seed holds in any batch."""

from array import array
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import InlaidError, InputError
from inlaid.ops.sampling import (
    NOT_FINITE,
    RULED_OUT,
    Draw,
    Logits,
    Sampled,
    likeliest,
    sample_row,
    top_logprobs,
)
from inlaid.sampling.params import SamplingParams

__all__ = [
    "Allowed",
    "Draw",
    "Logits",
    "Sampled",
    "Sampler",
    "likeliest",
    "sample_row",
    "top_logprobs",
]

Allowed = NDArray[np.bool_] | NDArray[np.uint8]  # A flag for each token, or llguidance's bitmask.

LOWEST_TEMPERATURE = 1e-6  # Up to this, sampling is greedy.
MAX_COUNT = 2**31 - 1  # More than any vocabulary holds, and the most that the kernels take.


class Sampler:
    """For each position, `draw` says how to sample it, and `accept` takes the result."""

    def __init__(
        self,
        sampling: SamplingParams,
        prompt_ids: Iterable[int],
        eos_ids: Collection[int],
        choice: int = 0,
    ) -> None:
        self._sampling = sampling
        self._eos_ids = array("i", eos_ids)
        seed = None if sampling.seed is None else [sampling.seed % 2**64, choice]
        self._random = np.random.default_rng(seed)
        self._uniform = self._random.random()  # The next position's.
        self._generated = 0
        self._seen = set(prompt_ids) if sampling.repetition_penalty != 1 else set()
        self._repeated = array("i", self._seen)
        # The logit bias, then an entry for each distinct token under the other two penalties.
        self._shifted = array("i", sampling.logit_bias)
        self._shifts = array("f", sampling.logit_bias.values())
        self._penalized: dict[int, tuple[int, int]] = {}  # A token's entry, and its count.

    def __call__(self, logits: Logits, allowed: Allowed | None = None) -> int:
        """Samples one position in numpy. `Ops.sample` is faster, and takes a whole batch."""
        return self.accept(sample_row(logits, self.draw(allowed)))

    def draw(self, allowed: Allowed | None = None) -> Draw:
        sampling, shifted, shifts = self._sampling, self._shifted, self._shifts
        if allowed is not None and allowed.dtype != np.uint8:
            allowed = np.packbits(allowed, bitorder="little")
        if self._generated < sampling.min_tokens:
            shifted = shifted + self._eos_ids
            shifts = shifts + array("f", [-np.inf]) * len(self._eos_ids)
        return Draw(
            allowed,  # type: ignore[arg-type]
            np.array(self._repeated) if self._repeated else None,
            sampling.repetition_penalty,
            np.array(shifted) if shifted else None,
            np.array(shifts) if shifted else None,
            sampling.temperature if sampling.temperature > LOWEST_TEMPERATURE else 0.0,
            min(max(sampling.top_k, 0), MAX_COUNT),
            sampling.top_p,
            sampling.min_p,
            self._uniform,
            sampling.top_logprobs and min(sampling.top_logprobs, MAX_COUNT),
        )

    def accept(self, sampled: Sampled) -> int:
        """Returns the token and moves on to the next position, or raises why there is none."""
        sampling, token = self._sampling, sampled.token
        if token == RULED_OUT:
            raise InputError("logit_bias, min_tokens and the schema rule out every token")
        if token == NOT_FINITE:
            raise InlaidError("the model's scores are not finite; try precision='fp32'")
        self._generated += 1
        if sampling.temperature:
            self._uniform = self._random.random()
        if sampling.repetition_penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self._repeated.append(token)
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._penalize(token)
        return token

    def _penalize(self, token: int) -> None:
        sampling = self._sampling
        entry, count = self._penalized.get(token, (len(self._shifted), 0))
        if not count:
            self._shifted.append(token)
            self._shifts.append(0)
        self._penalized[token] = entry, count + 1
        self._shifts[entry] = -sampling.presence_penalty - sampling.frequency_penalty * (count + 1)
