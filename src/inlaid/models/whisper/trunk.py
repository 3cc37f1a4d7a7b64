"""Whisper's spectrogram, convolutions and encoder stack, which other sound towers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import EncoderConfig, EncoderStack, Encoding
from inlaid.models.mel import slaney_filters
from inlaid.ops import Buffer, Matrix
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


def log_mel_spectrogram(samples: NDArray[np.float32], bins: int) -> NDArray[np.float32]:
    """`[len(samples) // HOP, bins]`, floored 80 dB under the loudest. Needs over half an FFT."""
    frames = sliding_window_view(np.pad(samples, FFT_SIZE // 2, "reflect"), FFT_SIZE)[::HOP][:-1]
    # Without a `norm`, numpy converts to float64 and back, and takes four times as long.
    taper = (np.hanning(FFT_SIZE + 1)[:-1] * FFT_SIZE).astype(np.float32)
    spectrum = np.fft.rfft(frames * taper, norm="forward")
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    # Not a matrix product: BLAS's threads would spin on the cores that the kernels need next.
    mel = np.stack([np.einsum("f,ft->t", taps, power[band]) for band, taps in _filters(bins)], 1)
    levels = np.log10(np.maximum(mel, 1e-10))
    return (np.maximum(levels, levels.max() - 8) + 4) / 4


@cache
def _filters(bins: int) -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    """For each mel bin, the few frequencies that it sums, and their weights."""
    filters = slaney_filters(SAMPLE_RATE, FFT_SIZE, bins).astype(np.float32)
    return [(np.flatnonzero(row), row[row != 0]) for row in filters]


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

    def __call__(self, mels: Sequence[NDArray[np.float32]], positions: Buffer) -> Encoding:
        """A row for every other frame, before the final norm. Each of `mels` is encoded alone, with
        `positions` from their start."""
        parts = []
        for mel in mels:
            x = self._convolve(self.ops.upload(mel), self.first)
            x = self._convolve(x, self.second, 2)
            parts.append(self.ops.add(x, positions[: len(x)]))
            yield
        return (yield from self.stack(self.ops.concatenate(parts), [len(x) for x in parts]))

    def _convolve(self, x: Buffer, kernel: Matrix, stride: int = 1) -> Buffer:
        ops, edge = self.ops, self.ops.zeros(1, x.shape[1])
        padded = ops.concatenate([edge, x, edge])
        taps = [padded[tap : tap + len(x) : stride, :, None] for tap in range(3)]
        neighbours = ops.concatenate(taps, dim=2)  # [frames, channels, 3]
        return ops.linear(neighbours.view(len(neighbours), -1), kernel, activation="gelu")
