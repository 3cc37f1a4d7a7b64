"""Inkling's towers. Neither has attention: each token's row comes from its own patch or frame."""

import math
from functools import reduce
from itertools import accumulate, combinations, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.encoder import Encoding
from inlaid.models.inkling.config import AudioConfig, VisionConfig
from inlaid.models.inkling.patches import normalized
from inlaid.models.inkling.sound import FRAMES_AT_ONCE
from inlaid.weights import Weights

EPS = 1e-6
PATCHES_AT_ONCE = 256


class Scale(NamedTuple):
    """How many frames and pixels a side one vector stands for, and its width."""

    frames: int
    side: int
    width: int


class PatchTower:
    """Each layer folds neighbouring vectors into one, until a single one is left of the patch."""

    def __init__(self, weights: Weights, config: VisionConfig, text_width: int) -> None:
        self.ops = weights.ops
        scales = plan_scales(config)
        scales[-1] = scales[-1]._replace(width=text_width)
        self.layers = []
        for index, (before, after) in enumerate(pairwise(scales)):
            frames, side = after.frames // before.frames, after.side // before.side
            matrix = weights.linear(
                {f"layers.linear_{index}": after.width}, before.width * frames * side**2
            )
            name = "final_norm" if index == config.layers - 1 else f"layers.norm_{index}"
            self.layers.append((frames, side, matrix, weights.rms_norm(name, after.width, EPS)))
        self.widest = max(scale.width * (config.patch_size // scale.side) ** 2 for scale in scales)

    def working_bytes(self, tokens: int) -> int:
        return 4 * 4 * min(tokens, PATCHES_AT_ONCE) * self.widest

    def __call__(self, patches: NDArray[np.int16]) -> Encoding:
        ops, (count, across, _, channels) = self.ops, patches.shape
        x = ops.upload(normalized(patches).reshape(-1, channels))  # A row for each vector.
        for index, (frames, side, matrix, norm) in enumerate(self.layers):
            if index:
                x = ops.activate(x, "gelu")
            # Join each square of `side` by `side` vectors into one, row by row. The frames of a
            # still are all the same, so to join `frames` of them is to repeat that.
            across //= side
            runs = x.view(count * across, side, across, -1)
            folded = ops.concatenate([runs[:, row] for row in range(side)] * frames, dim=2)
            x = ops.norm(ops.linear(folded.view(count * across**2, -1), matrix), norm)
            yield
        return x.view(count, -1)


class SoundTower:
    def __init__(self, weights: Weights, config: AudioConfig, text_width: int) -> None:
        self.ops = weights.ops
        self.table = weights.tensor("encoder.weight", config.mels * config.levels, text_width)
        self.levels = config.levels
        self.norm = weights.rms_norm("final_norm", text_width, EPS)

    def working_bytes(self, tokens: int) -> int:
        return 4 * 4 * min(tokens, FRAMES_AT_ONCE) * self.table.shape[1]

    def __call__(self, levels: NDArray[np.int32]) -> Encoding:
        ops, bins = self.ops, np.arange(levels.shape[1])
        rows = ops.upload((levels + self.levels * bins).T)  # [bins, frames], of the table.
        summed = reduce(
            ops.add, (ops.gather(self.table, rows[index]) for index in range(len(bins)))
        )
        yield
        return self.ops.norm(summed, self.norm)


def plan_scales(config: VisionConfig) -> list[Scale]:
    """The scale before the first layer and after each. The config does not state them.

    The candidates fold space by one prime factor at a time, largest first, and then time. Those
    are chosen at which a vector's volume grows most evenly from layer to layer.
    """
    size, steps = config.patch_size, config.layers
    scales = [Scale(1, 1, 3)]
    scales += [Scale(1, side, math.ceil(3 * side**2 / 64) * 64) for side in _growing(size)]
    scales += [Scale(frames, size, 64 * 3 * frames * size**2) for frames in _growing(config.frames)]
    ideals = np.linspace(0, math.log(3 * config.frames * size**2), steps + 1)
    costs = np.abs(ideals[:, None] - np.log([scale.frames * scale.side**2 for scale in scales]))
    if steps >= len(scales):
        chosen = costs.argmin(1).tolist()
    else:
        options = combinations(range(len(scales)), steps + 1)
        chosen = min(options, key=lambda picks: costs[range(steps + 1), picks].sum())
    return [scales[0], *(scales[index] for index in chosen[1:-1]), scales[-1]]


def _growing(number: int) -> list[int]:
    """The running products of the prime factors, largest first: 5, 10, 20, 40 for 40."""
    factors = []
    for prime in range(2, number + 1):
        while number % prime == 0:
            factors.append(prime)
            number //= prime
    return list(accumulate(reversed(factors), mul))
