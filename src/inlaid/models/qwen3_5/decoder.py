"""Qwen3.5's two kinds of layer: gated attention, and the gated delta rule."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from inlaid.layers.decoder import Batch, Block, DecoderConfig, GatedMlp, Layer, Mlp
from inlaid.layers.draft_head import DraftHead
from inlaid.layers.rotary import rotary_from_config
from inlaid.layers.state import RecurrentSpec
from inlaid.models.llama import decoder_config
from inlaid.models.qwen3_moe import QwenMixture
from inlaid.models.qwen3_vl import with_grid_axes
from inlaid.ops import Buffer, DeltaRule
from inlaid.weights import Source, Weights
from inlaid.weights.settings import section, setting, with_defaults
from inlaid.weights.source import zeros

DEFAULTS = {
    "vocab_size": 248_320,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "layer_types": [],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mtp_num_hidden_layers": 0,
    "mtp_use_dedicated_embeddings": False,
}
DEFAULTS_WITH_EXPERTS = DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
LINEAR, FULL = "linear_attention", "full_attention"

MlpBuilder = Callable[[Weights, DecoderConfig, int], Mlp]


class HybridLayers:
    """Reads the text config, and builds each layer as its type says."""

    def __init__(self, published: Mapping[str, Any], has_experts: bool) -> None:
        defaults = DEFAULTS_WITH_EXPERTS if has_experts else DEFAULTS
        self._text = text = with_defaults(published, defaults, ["layer_types"])
        self._mlp: MlpBuilder = QwenMixture(text, packed=True) if has_experts else GatedMlp
        count, interval = text["num_hidden_layers"], text["full_attention_interval"]
        usual = [LINEAR if (index + 1) % interval else FULL for index in range(count)]
        self._types = text["layer_types"] or usual
        if len(self._types) != count or set(self._types) - {LINEAR, FULL}:
            raise ValueError(f"layer_types must be {count} of {LINEAR} and {FULL}")

        rope = section(text, "rope_scaling") or section(text, "rope_parameters")
        share = setting(rope, "partial_rotary_factor", text["partial_rotary_factor"])
        size, whole = text["head_dim"], {"partial_rotary_factor": 1}
        if not 0 < (rotated := int(size * share)) <= size or rotated % 2 or size % 2:
            raise ValueError(f"partial_rotary_factor would turn {rotated} of {size} channels")
        text = {"max_position_embeddings": 32_768, **text, "rope_scaling": rope | whole}
        plain = decoder_config(text, "qwen3")
        rotary = with_grid_axes(rotary_from_config(text, rotated), rope, (11, 11, 10))
        attention = [replace(own, gated=True, rotated=rotated) for own in plain.attention]
        self.config = replace(plain, attention=attention, positional=rotary.padded(size))
        # A draft head of any other form than the published one is skipped.
        head = text["mtp_num_hidden_layers"], text["mtp_use_dedicated_embeddings"]
        self.states_draft_head = head == (1, False)

    def __call__(self, weights: Weights, config: DecoderConfig, index: int) -> Layer:
        if self._types[index] == FULL:
            return Block(weights, config, index, self._mlp)
        return DeltaLayer(weights, config, index, self._mlp, self._text)

    def draft_head(self, weights: Weights) -> DraftHead | None:
        """A fine-tune saved by transformers still states one, but has lost its tensors."""
        own = weights.at("mtp").unadapted()
        if not own.may_have("fc.weight"):
            return None
        return DraftHead(own, self.config, Block(own.at("layers.0"), self.config, 0, self._mlp))


class DeltaLayer(Layer):
    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        index: int,
        mlp: MlpBuilder,
        text: Mapping[str, Any],
    ) -> None:
        super().__init__(weights, config, index)
        own, width, ranks = weights.at("linear_attn").sensitive(), config.width, weights.share.ranks
        key_heads, heads = text["linear_num_key_heads"], text["linear_num_value_heads"]
        key_size, size = text["linear_key_head_dim"], text["linear_value_head_dim"]
        if heads % key_heads or key_heads % ranks:
            raise ValueError(
                f"{key_heads} linear key heads do not suit {heads} value heads in {ranks} ranks"
            )
        bounds = list(accumulate([0, key_heads * key_size, key_heads * key_size, heads * size]))
        channels, taps = bounds[-1], text["linear_conv_kernel_dim"]

        def thirds(source: Source) -> list[Source]:
            """Queries, keys and values, each of which ranks divide by heads."""
            return [source.rows(first, end) for first, end in pairwise(bounds)]

        self.norm = weights.rms_norm("input_layernorm", width, config.eps)
        qkv = thirds(own.source("in_proj_qkv.weight", channels, width))
        z = own.source("in_proj_z.weight", heads * size, width)
        self.inputs = own.column_parallel().pack(*qkv, z)
        # An error in a gate is compounded over every later token, so they stay in fp32.
        gates = [own.source(f"in_proj_{name}.weight", heads, width) for name in "ab"]
        biases = [own.source("dt_bias", heads), zeros(heads)]
        self.gates = own.exact().column_parallel().pack(*gates, bias=biases)

        held = np.hstack([np.arange(*own.share.of(b - a)) + a for a, b in pairwise(bounds)])
        filters = own.source("conv1d.weight", channels, 1, taps)
        rates = own.source("A_log", heads).mapped(lambda x: np.exp(x.astype(np.float32)))
        self.rule = DeltaRule(
            key_heads // ranks,
            key_size,
            own.keep(filters.mapped(lambda x: x[held, 0].T, taps, len(held))),
            own.keep(own.own_rows(rates)),
            own.with_norm_offset(0).rms_norm("norm", size, config.eps),
        )
        self.out = own.row_parallel().linear({"out_proj": width}, heads * size)
        self.mlp = mlp(weights, config, index)
        self.state_specs = [RecurrentSpec(self.rule.state_floats)]
        self.working_floats += 2 * self.inputs.outputs + self.mlp.working_floats

    def __call__(self, x: Buffer, batch: Batch, state: Buffer) -> Buffer:
        ops = self.ops
        assert batch.slots is not None
        inputs, gates = (ops.linear(x, own, norm=self.norm) for own in (self.inputs, self.gates))
        mixed = ops.delta_rule(inputs, gates, self.rule, state, batch.slots)
        return self.mlp(self.project(mixed, self.out, x), batch)
