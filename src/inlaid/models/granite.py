"""Granite MoE: Llama's attention, experts in every layer, and a few constant factors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inlaid.layers.decoder import MAX_FRAGILE_WIDTH, Block, Decoder, DecoderConfig, Mlp
from inlaid.layers.mixture import Bank, Mixture
from inlaid.models.call_formats import GRANITE, HERMES
from inlaid.models.family import Family
from inlaid.models.llama import decoder_config
from inlaid.models.model import Model
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import with_defaults

# transformers' names in memory, which it can also save, and the published ones.
RENAMED = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
DEFAULTS = {
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


class GraniteMoe(Family):
    call_formats = (HERMES, GRANITE)
    renamed = RENAMED

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        config = with_defaults(checkpoint.config, DEFAULTS)
        plain, scale = decoder_config(config, "llama"), config["attention_multiplier"]
        self.config = replace(
            plain,
            attention=[replace(layer, scale=scale) for layer in plain.attention],
            embedding_scale=config["embedding_multiplier"],
            residual_scale=config["residual_multiplier"],
            logit_scale=1 / config["logits_scaling"],
        )
        self.count = config["num_local_experts"]
        self.chosen = config["num_experts_per_tok"]

    def build(self, weights: Weights) -> Model:
        return Model(Decoder(weights.part("decoder"), self.config, layer=self._layer))

    def _layer(self, weights: Weights, config: DecoderConfig, index: int) -> Block:
        """Rounding in an early layer can change the choice of every router after it. So a narrow
        model keeps the first half of its layers in 16 bits."""
        is_early = index < len(config.attention) // 2
        if is_early and weights.precision == "int8" and config.width <= MAX_FRAGILE_WIDTH:
            weights = replace(weights.unquantized(), kv_precision=weights.cache_precision)
        return Block(weights, config, index, self._mixture)

    def _mixture(self, weights: Weights, config: DecoderConfig, index: int) -> Mlp:
        own, width, hidden = weights.at("block_sparse_moe"), config.width, config.mlp_width
        up = own.source("input_linear.weight", self.count, 2 * hidden, width)
        down = own.source("output_linear.weight", self.count, width, hidden)
        bank = Bank(
            weights,
            router=own.source("router.layer.weight", self.count, width),
            ups=[[expert] for expert in up.unstacked()],
            downs=down.unstacked(),
            chosen=self.chosen,
            activation=config.activation,
            scale=config.residual_scale,
        )
        return Mixture(weights.rms_norm("post_attention_layernorm", width, config.eps), [bank])
