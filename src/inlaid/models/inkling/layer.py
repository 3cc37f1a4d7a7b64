"""Inkling's layer. It has no rotary embedding: convolutions and a bias by distance give order."""

from collections.abc import Callable
from typing import Any

from inlaid.layers.decoder import Batch, DecoderConfig, Layer
from inlaid.layers.feedforward import Feedforward
from inlaid.layers.mixture import Bank
from inlaid.layers.state import ConvolutionSpec
from inlaid.models.inkling.config import InklingConfig
from inlaid.models.inkling.experts import dense_mlp, expert_bank
from inlaid.ops import Buffer
from inlaid.weights import Source, Weights


class InklingLayer(Layer):
    def __init__(
        self, weights: Weights, config: DecoderConfig, index: int, own: InklingConfig
    ) -> None:
        super().__init__(weights, config, index)
        attention, width, eps = self.attention, config.width, config.eps
        attn, size = weights.at("attn").sensitive(), attention.head_size
        q, kv = attention.heads * size, attention.kv_heads * size
        extent = attention.window or own.relative_extent

        self.norm = weights.rms_norm("attn_norm", width, eps)
        self.qkv = attn.column_parallel().linear({"wq_du": q, "wk_dv": kv, "wv_dv": kv}, width)
        self.q_norm, self.k_norm = (attn.rms_norm(f"{name}_norm", size, eps) for name in "qk")
        self.relative = attn.column_parallel().linear(
            {"wr_du": attention.heads * own.relative_width}, width
        )
        # Each head weighs these rows by its `relative` values, which gives a bias per distance.
        profiles = attn.source("rel_logits_proj.proj", own.relative_width, extent)
        self.profiles = attn.exact().pack(profiles.transposed())
        self.out = attn.row_parallel().linear({"wo_ud": width}, q)
        self.mlp_norm = weights.rms_norm("mlp_norm", width, eps)
        build: Callable[..., Feedforward | Bank] = dense_mlp if own.dense[index] else expert_bank
        self.mlp = build(weights.at("mlp"), own)

        def stored(name: str, channels: int) -> Source:
            return weights.source(f"{name}_sconv.weight", channels, 1, own.taps)

        # Four convolutions: of keys, of values, and of the outputs of attention and of the MLP.
        filters = [weights.own_rows(stored(name, kv)) for name in ("attn.k", "attn.v")]
        filters += [stored(name, width) for name in ("attn", "mlp")]
        self.filters = [  # [taps, channels]
            weights.keep(source.mapped(lambda x: x[:, 0].T, own.taps, source.shape[0]))
            for source in filters
        ]
        self.state_specs += [ConvolutionSpec(source.shape[0], own.taps) for source in filters]
        self.working_floats += attention.heads * extent + self.mlp.working_floats

    def __call__(self, x: Buffer, batch: Batch, state: list[Any]) -> Buffer:
        ops, metadata, window = self.ops, self.metadata_of(batch), self.attention.window
        cache, *convolutions = state

        def convolved(number: int, y: Buffer, residual: Buffer | None = None) -> Buffer:
            past = convolutions[number]
            return ops.convolve(y, self.filters[number], past, batch.window_metadata, residual)

        q, k, v = ops.linear(x, self.qkv, norm=self.norm).split(self.widths, dim=1)
        k, v = convolved(0, k), convolved(1, v)
        ops.write_cache(q, k, v, cache, metadata, q_norm=self.q_norm, k_norm=self.k_norm)
        by_head = ops.linear(x, self.relative, norm=self.norm).view(-1, self.profiles.inputs)
        bias = ops.linear(by_head, self.profiles).view(len(x), -1)
        gain = None if window else batch.positional[0]
        mixed = ops.attend(
            q, cache, metadata, scale=self.scale, window=window, bias=bias, gain=gain
        )
        x = convolved(2, self.project(mixed, self.out), residual=x)
        return convolved(3, self.mlp(x, self.mlp_norm), residual=x)
