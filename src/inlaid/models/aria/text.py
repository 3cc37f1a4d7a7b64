"""Llama's attention, and in every layer routed experts beside one shared MLP."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from inlaid.layers.decoder import Block, Decoder, DecoderConfig, Mlp
from inlaid.layers.feedforward import Feedforward
from inlaid.layers.mixture import Bank, Mixture
from inlaid.models.llama import decoder_config
from inlaid.weights import Weights
from inlaid.weights.settings import section, setting


@dataclass(frozen=True)
class TextConfig:
    decoder: DecoderConfig  # Its `mlp_width` is that of one expert.
    experts: int
    chosen: int
    shared: int  # The shared MLP is as wide as this many experts.

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TextConfig":
        text = section(config, "text_config", required=True)
        overrides = {
            # In a legacy config, `intermediate_size` is left over from Llama and means nothing.
            "intermediate_size": text.get("moe_intermediate_size")
            or text.get("intermediate_size", 4096),
            "tie_word_embeddings": config.get("tie_word_embeddings", False),
        }
        # vLLM reads this from the top of the config. transformers has no such setting.
        scale = 1.0 if config.get("logit_scale") is None else setting(config, "logit_scale", 1.0)
        return cls(
            replace(decoder_config(text | overrides, "llama"), logit_scale=scale),
            experts=setting(text, "moe_num_experts", 8),
            chosen=setting(text, "moe_topk", 2),
            shared=setting(text, "moe_num_shared_experts", 2),
        )


def build_decoder(weights: Weights, text: TextConfig) -> Decoder:
    return Decoder(weights, text.decoder, layer=partial(Block, mlp=partial(_mixture, text)))


def _mixture(text: TextConfig, weights: Weights, config: DecoderConfig, index: int) -> Mlp:
    own, width, hidden = weights.at("mlp"), config.width, config.mlp_width
    # Unlike a Linear, each expert is stored with its inputs first.
    up = own.source("experts.fc1.weight", text.experts, width, 2 * hidden)
    down = own.source("experts.fc2.weight", text.experts, hidden, width)
    bank = Bank(
        weights,
        router=own.source("router.weight", text.experts, width),
        ups=[[expert.transposed()] for expert in up.unstacked()],
        downs=[expert.transposed() for expert in down.unstacked()],
        chosen=text.chosen,
        activation="silu",  # `hidden_act` is the shared MLP's alone.
    )
    shared = None
    if wide := text.shared * hidden:
        mlp = own.at("shared_experts")
        shared = Feedforward.gated(mlp, width, wide, config.activation, config.mlp_bias)
    return Mixture(weights.rms_norm("post_attention_layernorm", width, config.eps), [bank], shared)
