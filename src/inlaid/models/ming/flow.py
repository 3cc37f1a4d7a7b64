"""Speech codes to a mel by flow matching, as the continuation of a voice's reference."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.models.ming.conformer import Conformer
from inlaid.models.ming.estimator import Estimator
from inlaid.models.ming.rows import Steps, linear
from inlaid.models.ming.settings import Settings
from inlaid.models.ming.voices import Voice
from inlaid.ops import Ops
from inlaid.weights import Weights

STEPS = 10
TIMES = [1 - math.cos(math.pi / 2 * step / STEPS) for step in range(STEPS + 1)]
NOISE_FRAMES = 15000


class Flow:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.ops: Ops[Any] = weights.ops
        self.guidance = settings.guidance
        self.conformer = Conformer(weights)
        self.bins = self.conformer.out.outputs
        speaker_width = weights.size("spk_embed_affine_layer.weight", 1)
        self.speaker = linear(weights.exact(), "spk_embed_affine_layer", speaker_width, self.bins)
        self.estimator = Estimator(weights.at("decoder.estimator"), self.bins, settings.heads)

    def working_bytes(self, frames: int) -> int:
        networks = self.conformer.working_bytes(frames) + self.estimator.working_bytes(2 * frames)
        return networks + 4 * self.bins * NOISE_FRAMES

    def noise(self) -> Tensor:
        """`[frames, bins]` of the fixed noise from which the authors start every sentence."""
        return torch.randn(self.bins, NOISE_FRAMES, generator=torch.Generator().manual_seed(0)).T

    def __call__(self, codes: Sequence[int], voice: Voice, noise: Tensor) -> Steps:
        """The mel of `codes`, `[frames, bins]`."""
        device, known = self.ops.device, len(voice.mel)
        guess = yield from self.conformer(torch.tensor([*voice.mel_codes, *codes], device=device))
        speaker = F.normalize(voice.mel_speaker[None].to(device))
        # Guidance compares two sequences: the second sees only the mel so far.
        inputs = guess.new_zeros(2, len(guess), 4, self.bins)
        inputs[0, :, 1] = guess
        inputs[0, :, 2] = self.ops.linear(speaker, self.speaker)
        inputs[0, :known, 3] = voice.mel
        mel = inputs[:, :, 0]
        mel[:] = noise[: len(guess)]
        for time, following in pairwise(TIMES):
            guided, free = yield from self.estimator(inputs.flatten(2), time)
            mel += (following - time) * (guided + self.guidance * (guided - free))
        return mel[0, known:].clone()
