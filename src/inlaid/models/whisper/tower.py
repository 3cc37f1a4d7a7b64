"""Whisper's encoder: from a window of samples to the rows for the decoder's cross-attention."""

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.decoder import DecoderConfig
from inlaid.layers.encoder import Encoding
from inlaid.models.whisper.decoder import text_start
from inlaid.models.whisper.trunk import ROW_SAMPLES, Trunk, TrunkConfig, log_mel_spectrogram
from inlaid.weights import Weights


class Tower:
    def __init__(self, weights: Weights, config: TrunkConfig, text: DecoderConfig) -> None:
        self.ops = weights.ops
        self.bins = config.bins
        self.rows, self.slots = text.cross_tokens, text_start(text)
        self.trunk = Trunk(weights, config)
        self.positions = weights.tensor("embed_positions.weight", self.rows, text.width)
        self.norm = weights.layer_norm("layer_norm", text.width, config.encoder.eps)

    def working_bytes(self, tokens: int) -> int:
        spectrum = 4 * 5 * self.rows * ROW_SAMPLES
        return spectrum + self.trunk.stack.working_bytes(self.rows)

    def __call__(self, samples: NDArray[np.float32]) -> Encoding:
        """A short window is filled with silence, as in training."""
        whole = np.pad(samples, (0, self.rows * ROW_SAMPLES - len(samples)))
        x = yield from self.trunk([log_mel_spectrogram(whole, self.bins)], self.positions)
        padding = self.ops.zeros(self.slots - self.rows, x.shape[1])
        return self.ops.concatenate([self.ops.norm(x, self.norm), padding])
