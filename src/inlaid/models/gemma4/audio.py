"""Gemma 4's tower for sound: a conformer. A token looks back on only a few others, so attention
and the convolutions are small, and run on the host."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import Encoding
from inlaid.models.gemma4.towers import ClippedLinear, Embedder
from inlaid.ops import Activation, Buffer, Norm
from inlaid.weights import Weights
from inlaid.weights.settings import with_defaults, without_nulls

Floats = NDArray[np.float32]

DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "hidden_act": "silu",
    "subsampling_conv_channels": (128, 32),
    "conv_kernel_size": 5,
    "residual_weight": 0.5,
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
    "use_clipped_linears": True,
    "rms_norm_eps": 1e-6,
    "output_proj_dims": 1536,
}
MOST_TOKENS = 750  # 30 seconds.
EPS = 1e-6  # Of most norms, whatever the config says.


@dataclass(frozen=True)
class AudioConfig:
    width: int
    layers: int
    heads: int
    activation: Activation
    channels: tuple[int, int]  # Of the two convolutions. The first is also the number of mels.
    taps: int
    residual_weight: float
    window: int  # The tokens that one sees, itself included.
    cap: float
    is_clipped: bool
    eps: float
    outputs: int

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> "AudioConfig":
        audio = with_defaults(without_nulls(published), DEFAULTS)
        window = audio["attention_context_left"] - 1
        first, second = audio["subsampling_conv_channels"]
        if audio["attention_context_right"] or audio["attention_chunk_size"] != window:
            raise ValueError("the sound tower must look back by one chunk, and not ahead")
        return cls(
            width=audio["hidden_size"],
            layers=audio["num_hidden_layers"],
            heads=audio["num_attention_heads"],
            activation=activation_named(audio["hidden_act"]),
            channels=(first, second),
            taps=audio["conv_kernel_size"],
            residual_weight=audio["residual_weight"],
            window=window,
            cap=audio["attention_logit_cap"],
            is_clipped=audio["use_clipped_linears"],
            eps=audio["rms_norm_eps"],
            outputs=audio["output_proj_dims"],
        )


class Subsampling:
    """A 3 by 3 convolution with a stride of 2, a LayerNorm and a ReLU."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, eps: float) -> None:
        self.ops = weights.ops
        self.matrix = weights.unquantized().linear({"conv": outputs}, inputs, 3, 3)
        self.norm = Norm(weights.tensor("norm.weight", outputs), None, eps, centered=True)

    def __call__(self, x: Floats) -> Floats:
        """Takes and gives `[time, frequency, channels]`, with the first two halved."""
        ops, padded = self.ops, np.pad(x, ((1, 1), (1, 1), (0, 0)))
        squares = sliding_window_view(padded, (3, 3), axis=(0, 1))[::2, ::2]
        y = ops.linear(ops.upload(squares.reshape(-1, self.matrix.inputs)), self.matrix)
        return np.maximum(ops.download(ops.norm(y, self.norm)), 0).reshape(*squares.shape[:2], -1)


class HalfFeedforward:
    def __init__(self, weights: Weights, config: AudioConfig) -> None:
        self.ops, self.activation, width = weights.ops, config.activation, config.width
        self.norm = weights.rms_norm("pre_layer_norm", width, EPS)
        self.up = ClippedLinear(weights.at("ffw_layer_1"), 4 * width, width, config.is_clipped)
        self.down = ClippedLinear(weights.at("ffw_layer_2"), width, 4 * width, config.is_clipped)
        scaled = weights.source("post_layer_norm.weight", width) * config.residual_weight
        self.output_norm = Norm(weights.keep(scaled), None, EPS, centered=False)

    def __call__(self, x: Buffer) -> Buffer:
        hidden = self.ops.activate(self.up(self.ops.norm(x, self.norm)), self.activation)
        return self.ops.add_norm(self.down(hidden), self.output_norm, x)


class LocalAttention:
    def __init__(self, weights: Weights, config: AudioConfig) -> None:
        self.ops, self.config, width = weights.ops, config, config.width
        self.q, self.k, self.v, self.out = (
            ClippedLinear(weights.at(name), width, width, config.is_clipped)
            for name in ("q_proj", "k_proj", "v_proj", "post")
        )
        self.relative = weights.unquantized().linear({"relative_k_proj": width}, width)
        stored = weights.array("per_dim_scale", width // config.heads)
        self.q_scale = np.logaddexp(stored, 0) / (len(stored) ** 0.5 * math.log(2))

    def __call__(self, x: Buffer, distances: Buffer) -> Buffer:
        """`distances` has an embedding for each token of the window, the oldest first."""
        ops, window, cap = self.ops, self.config.window, self.config.cap

        def by_head(rows: Buffer) -> Floats:
            return ops.download(rows).reshape(len(rows), self.config.heads, -1)

        q = by_head(self.q(x)) * self.q_scale
        keys = _recent(by_head(self.k(x)) * math.log2(1 + math.e), window)
        by_distance = by_head(ops.linear(distances, self.relative))
        scores = np.einsum("thd,twhd->thw", q, keys) + np.einsum("thd,whd->thw", q, by_distance)
        scores = cap * np.tanh(scores / cap)
        is_seen = np.arange(len(x))[:, None, None] + np.arange(window) >= window - 1
        scores = np.where(is_seen, scores, -np.inf)
        shares = np.exp(scores - scores.max(2, keepdims=True))
        shares /= shares.sum(2, keepdims=True)
        mixed = np.einsum("thw,twhd->thd", shares, _recent(by_head(self.v(x)), window))
        return self.out(ops.upload(mixed.reshape(len(x), -1)))


class Convolution:
    def __init__(self, weights: Weights, config: AudioConfig) -> None:
        self.ops, self.activation, width = weights.ops, config.activation, config.width
        self.norm = weights.rms_norm("pre_layer_norm", width, config.eps)
        self.start = ClippedLinear(weights.at("linear_start"), 2 * width, width, config.is_clipped)
        stored = weights.source("depthwise_conv1d.weight", width, 1, config.taps)
        self.filters = weights.keep_array(stored.mapped(lambda x: x[:, 0].T, config.taps, width))
        self.output_norm = weights.rms_norm("conv_norm", width, config.eps)
        self.end = ClippedLinear(weights.at("linear_end"), width, width, config.is_clipped)

    def __call__(self, x: Buffer) -> Buffer:
        ops = self.ops
        gated = ops.download(ops.gate(*self.start(ops.norm(x, self.norm)).chunk(2, dim=1)))
        y = ops.upload(np.einsum("twc,wc->tc", _recent(gated, len(self.filters)), self.filters))
        return ops.add(self.end(ops.activate(ops.norm(y, self.output_norm), self.activation)), x)


class ConformerBlock:
    def __init__(self, weights: Weights, config: AudioConfig) -> None:
        self.ops = weights.ops
        self.first, self.last = (
            HalfFeedforward(weights.at(f"feed_forward{n}"), config) for n in "12"
        )
        self.attention = LocalAttention(weights.at("self_attn"), config)
        self.convolution = Convolution(weights.at("lconv1d"), config)
        self.norm, self.attention_norm, self.output_norm = (
            weights.rms_norm(f"norm_{name}", config.width, EPS)
            for name in ("pre_attn", "post_attn", "out")
        )

    def __call__(self, x: Buffer, distances: Buffer) -> Encoding:
        ops, x = self.ops, self.first(x)
        yield
        x = ops.add_norm(self.attention(ops.norm(x, self.norm), distances), self.attention_norm, x)
        yield
        x = self.convolution(x)
        yield
        return ops.norm(self.last(x), self.output_norm)


class AudioTower:
    def __init__(self, weights: Weights, config: AudioConfig, width: int) -> None:
        self.ops, self.config = weights.ops, config
        own, (mels, channels) = weights.at("audio_tower"), config.channels
        stem = own.at("subsample_conv_projection").unquantized()
        self.stem = [
            Subsampling(stem.at("layer0"), 1, mels, config.eps),
            Subsampling(stem.at("layer1"), mels, channels, config.eps),
        ]
        self.inputs = stem.linear({"input_proj_linear": config.width}, mels // 4 * channels)
        self.blocks = [ConformerBlock(own.at(f"layers.{i}"), config) for i in range(config.layers)]
        self.out = own.unquantized().linear(
            {"output_proj": config.outputs}, config.width, bias=True
        )
        self.embedder = Embedder(weights.at("embed_audio"), config.outputs, width, config.eps)

    def working_bytes(self, tokens: int) -> int:
        """The peak is usually in the stem: one convolution's output, and the next one's patches."""
        stem = 6 * self.config.channels[0] ** 2
        return 4 * min(tokens, MOST_TOKENS) * max(stem, 16 * self.config.width)

    def __call__(self, mels: Floats) -> Encoding:
        ops, features = self.ops, mels[:, :, None]
        for layer in self.stem:
            features = layer(features)
            yield
        x = ops.linear(ops.upload(features.reshape(len(features), -1)), self.inputs)
        rates = np.geomspace(1, 1e-4, self.config.width // 2)
        angles = np.arange(self.config.window)[::-1, None] * rates
        distances = ops.upload(np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32))
        for block in self.blocks:
            x = yield from block(x, distances)
            yield
        return self.embedder(ops.linear(x, self.out))


def _recent(x: Floats, count: int) -> Floats:
    """A view, `[tokens, count, ...]`, of each token's last ones. Before the first are zeros."""
    padded = np.concatenate([np.zeros((count - 1, *x.shape[1:]), np.float32), x])
    return np.moveaxis(sliding_window_view(padded, count, axis=0), -1, 1)
