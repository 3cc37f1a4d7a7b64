"""Whisper's way from samples to rows, which other families' sound towers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import EncoderConfig, EncoderStack, Encoding
from inlaid.models.mel import slaney_filters
from inlaid.ops import Matrix, upload
from inlaid.weights import Weights

SAMPLE_RATE, FFT_SIZE, HOP = 16_000, 400, 160
ROW_SAMPLES = 2 * HOP

# A block's stored names, and the encoder stack's. Each follows the block's number.
BLOCK_NAMES = {
    r"self_attn_layer_norm\.": "layer_norm1.",
    r"final_layer_norm\.": "layer_norm2.",
    r"fc([12])\.": r"mlp.fc\2.",
}


def renamed_blocks(layers: str) -> dict[str, str]:
    """For `Family.renamed`. `layers` is the pattern of what stands before a block's number."""
    return {rf"({layers}\.\d+\.){old}": rf"\g<1>{new}" for old, new in BLOCK_NAMES.items()}


def log_mel(samples: NDArray[np.float32], bins: int) -> Tensor:
    """`[len(samples) // HOP, bins]`, floored 80 dB under the loudest. Needs over half an FFT."""
    window = torch.hann_window(FFT_SIZE)
    spectrum = torch.stft(
        torch.from_numpy(samples), FFT_SIZE, HOP, window=window, return_complex=True
    )
    power = torch.view_as_real(spectrum.T[:-1]).square().sum(-1)
    levels = (power @ _filters(bins)).clamp_(min=1e-10).log10_()
    return levels.clamp_(min=levels.max() - 8).add_(4).div_(4)


@cache
def _filters(bins: int) -> Tensor:
    return torch.from_numpy(slaney_filters(SAMPLE_RATE, FFT_SIZE, bins).T).float()


@dataclass(frozen=True)
class TrunkConfig:
    encoder: EncoderConfig
    bins: int

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TrunkConfig":
        encoder = EncoderConfig(
            width=config["d_model"],
            mlp_width=config["encoder_ffn_dim"],
            layers=config["encoder_layers"],
            heads=config["encoder_attention_heads"],
            eps=1e-5,
            activation=activation_named(config.get("activation_function", "gelu")),
            key_bias=False,
        )
        return cls(encoder, config["num_mel_bins"])


class Trunk:
    def __init__(self, weights: Weights, config: TrunkConfig) -> None:
        self.ops = weights.ops
        width = config.encoder.width
        self.first = weights.unquantized().linear({"conv1": width}, config.bins, 3, bias=True)
        self.second = weights.linear({"conv2": width}, width, 3, bias=True)
        self.stack = EncoderStack(weights.at("layers"), config.encoder)

    def __call__(self, mels: Sequence[Tensor], positions: Tensor) -> Encoding:
        """A row for every other frame, before the final norm. Each of `mels` is heard alone, with
        `positions` from their start."""
        parts = []
        for mel in mels:
            x = self._convolve(upload(mel, self.ops.device), self.first)
            x = self._convolve(x, self.second, 2)
            parts.append(x + positions[: len(x)])
            yield
        return (yield from self.stack(torch.cat(parts), [len(x) for x in parts]))

    def _convolve(self, x: Tensor, kernel: Matrix, stride: int = 1) -> Tensor:
        neighbours = pad(x, (0, 0, 1, 1)).unfold(0, 3, stride)  # [frames, channels, 3]
        return self.ops.linear(neighbours.flatten(1).contiguous(), kernel, activation="gelu")
