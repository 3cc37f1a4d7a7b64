"""Where ERNIE keeps its two banks of experts."""

from inlaid.layers.decoder import DecoderConfig
from inlaid.layers.feedforward import Feedforward
from inlaid.layers.mixture import Bank, Mixture
from inlaid.models.ernie.config import ExpertsConfig
from inlaid.weights import Weights

ROUTERS = ("gate.weight", "gate.weight_1")  # Text, vision.
PACKED_BANKS = ("text_moe", "vision_moe")
CORRECTION = "moe_statics.e_score_correction_bias"


def banked_mixture(weights: Weights, text: DecoderConfig, config: ExpertsConfig) -> Mixture:
    own, width, count = weights.at("mlp"), text.width, config.count
    rule = {"chosen": config.chosen, "activation": text.activation}

    def packed_bank(number: int) -> Bank:
        """A bank whose experts are stacked in one tensor, as transformers can save them."""
        part, hidden = own.at(PACKED_BANKS[number]), config.widths[number]
        ups = part.source("experts.gate_up_proj", count, 2 * hidden, width).unstacked()
        downs = part.source("experts.down_proj", count, width, hidden).unstacked()
        router = part.source("gate.weight", count, width)
        bias = part.tensor(f"gate.{CORRECTION}", 1, count)[0]
        return Bank(weights, router, [[both] for both in ups], downs, bias=bias, **rule)

    def published_bank(number: int) -> Bank:
        """A bank as Baidu publishes it: a tensor for each expert, numbered through both banks."""
        hidden = config.widths[number]
        experts = [own.at(f"experts.{number * count + i}") for i in range(count)]
        ups = [
            [expert.source(f"{half}_proj.weight", hidden, width) for half in ("gate", "up")]
            for expert in experts
        ]
        downs = [expert.source("down_proj.weight", width, hidden) for expert in experts]
        router = own.source(ROUTERS[number], width, count).transposed()
        bias = own.tensor(CORRECTION, len(ROUTERS), count)[number]
        return Bank(weights, router, ups, downs, bias=bias, **rule)

    bank = packed_bank if own.has("text_moe.gate.weight") else published_bank
    shared = None
    if wide := config.shared * config.widths[0]:
        mlp = own.at("shared_experts")
        shared = Feedforward.gated(mlp, width, wide, text.activation, text.mlp_bias)
    norm = weights.rms_norm("post_attention_layernorm", width, text.eps)
    return Mixture(norm, [bank(number) for number in range(len(ROUTERS))], shared)
