"""Qwen2.5-Omni's sound tower: Whisper's trunk on two seconds at a time, its rows then paired."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.encoder import Encoding
from inlaid.models.whisper.trunk import HOP, SAMPLE_RATE, Trunk, TrunkConfig, log_mel_spectrogram
from inlaid.ops import Matrix
from inlaid.prompt import Span, digest_of
from inlaid.weights import Weights
from inlaid.weights.settings import with_defaults

MAX_SAMPLES = 30 * SAMPLE_RATE
SPECTRUM_BYTES = 8 * 4 * MAX_SAMPLES  # Working space for `Sound.spectrogram`.
DEFAULTS = {
    "d_model": 1280,
    "encoder_ffn_dim": 5120,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "num_mel_bins": 128,
    "n_window": 100,
}


@dataclass(frozen=True, eq=False)
class Sound:
    samples: NDArray[np.float32]
    padding: int = 0  # Samples of silence after them, which are encoded but give no tokens.

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes

    @property
    def frames(self) -> int:
        return math.ceil((len(self.samples) + self.padding) / HOP)

    @property
    def tokens(self) -> int:
        return math.ceil(len(self.samples) / HOP / 2) // 2

    def span(self) -> Span:
        return Span("audio", digest_of(self.samples, self.padding), self.tokens, self)

    def spectrogram(self, bins: int) -> NDArray[np.float32]:
        """`[frames, bins]`, computed on the sound padded with silence, as the reference does."""
        padded = np.pad(self.samples, (0, max(0, MAX_SAMPLES - len(self.samples))))
        return log_mel_spectrogram(padded, bins)[: self.frames]


@dataclass(frozen=True)
class SoundConfig:
    trunk: TrunkConfig
    window: int  # The rows that attend to each other, each of two frames.

    @classmethod
    def read(cls, audio: Mapping[str, Any]) -> "SoundConfig":
        audio = with_defaults(audio, DEFAULTS)
        return cls(TrunkConfig.read(audio), audio["n_window"])


class SoundTower:
    """The sound tower without its projector, of which each task has its own."""

    def __init__(self, weights: Weights, config: SoundConfig) -> None:
        self.ops = weights.ops
        self.config = config
        width = config.trunk.encoder.width
        self.trunk = Trunk(weights, config.trunk)
        self.norm = weights.layer_norm("ln_post", width, config.trunk.encoder.eps)
        rates = np.exp(-math.log(10_000) / (width // 2 - 1) * np.arange(width // 2))
        angles = np.arange(config.window)[:, None] * rates
        self.positions = self.ops.upload(np.hstack([np.sin(angles), np.cos(angles)], dtype="f4"))

    def __call__(self, sound: Sound) -> Encoding:
        mel, size = sound.spectrogram(self.config.trunk.bins), 2 * self.config.window
        x = yield from self.trunk(np.split(mel, range(size, len(mel), size)), self.positions)
        end = 2 * sound.tokens
        return self.ops.scale(self.ops.add(x[0:end:2], x[1:end:2]), 0.5)


class SoundEncoder:
    def __init__(self, tower: SoundTower, weights: Weights, projector: str, width: int) -> None:
        self.tower = tower
        inputs = tower.config.trunk.encoder.width
        self.projector = _projector(weights.unquantized(), projector, width, inputs)

    def working_bytes(self, tokens: int) -> int:
        rows = MAX_SAMPLES // HOP // 2  # Even a short sound may be padded to so many.
        return SPECTRUM_BYTES + self.tower.trunk.stack.working_bytes(rows) + 4 * rows * self.width

    @property
    def width(self) -> int:
        return self.projector.outputs

    def __call__(self, sound: Sound) -> Encoding:
        x = yield from self.tower(sound)
        return self.tower.ops.linear(x, self.projector, norm=self.tower.norm)


def _projector(weights: Weights, name: str, width: int, inputs: int) -> Matrix:
    """The projector. Where a checkpoint keeps the tower's last layer apart, it is folded in."""
    if not weights.has("audio_tower.proj.weight"):
        return weights.linear({name: width}, inputs, bias=True)
    between = weights.size("audio_tower.proj.weight", 0)
    first = weights.source("audio_tower.proj.weight", between, inputs)
    first_bias = weights.source("audio_tower.proj.bias", between)
    second = weights.source(f"{name}.weight", width, between)
    matrix = second.mapped(lambda x: x.astype(np.float32) @ first.whole(), width, inputs)
    bias = weights.source(f"{name}.bias", width).mapped(
        lambda x: x.astype(np.float32) + second.whole() @ first_bias.whole()
    )
    return weights.pack(matrix, bias=[bias])
