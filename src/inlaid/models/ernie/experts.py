"""Where ERNIE keeps its two banks of experts."""

from inlaid.layers.decoder import DecoderConfig
from inlaid.layers.mixture import Bank, Mixture
from inlaid.models.ernie.config import ExpertsConfig
from inlaid.ops import Experts, Matrix
from inlaid.weights import Weights

ROUTERS = ("gate.weight", "gate.weight_1")  # Text, vision.
PACKED_BANKS = ("text_moe", "vision_moe")
CORRECTION = "moe_statics.e_score_correction_bias"


def banked_mixture(weights: Weights, text: DecoderConfig, config: ExpertsConfig) -> Mixture:
    own, width, count = weights.at("mlp"), text.width, config.count

    def mlp(path: str, hidden: int, bias: bool = False) -> tuple[Matrix, Matrix]:
        parts = own.at(path)
        up = parts.linear({"gate_proj": hidden, "up_proj": hidden}, width, bias=bias, gated=True)
        return up, parts.linear({"down_proj": width}, hidden, bias=bias)

    def packed_bank(number: int) -> Bank:
        """As transformers keeps it in memory, and can save it."""
        part, hidden = own.at(PACKED_BANKS[number]), config.widths[number]
        up = part.source("experts.gate_up_proj", count, 2 * hidden, width).unstacked()
        down = part.source("experts.down_proj", count, width, hidden).unstacked()
        experts = Experts(
            [part.pack(expert, gated=True) for expert in up],
            [part.pack(expert) for expert in down],
            config.chosen,
            text.activation,
            bias=part.tensor(f"gate.{CORRECTION}", 1, count)[0],
        )
        return Bank(part.exact().linear({"gate": count}, width), experts)

    def published_bank(number: int) -> Bank:
        """Experts are numbered through both banks."""
        corrections = own.tensor(CORRECTION, len(ROUTERS), count)
        indices = range(number * count, (number + 1) * count)
        up, down = zip(*(mlp(f"experts.{i}", config.widths[number]) for i in indices), strict=True)
        router = own.exact().pack(own.source(ROUTERS[number], width, count).transposed())
        return Bank(
            router, Experts(up, down, config.chosen, text.activation, bias=corrections[number])
        )

    bank = packed_bank if own.has("text_moe.gate.weight") else published_bank
    shared_width = config.shared * config.widths[0]
    return Mixture(
        weights.ops,
        weights.rms_norm("post_attention_layernorm", width, text.eps),
        [bank(number) for number in range(len(ROUTERS))],
        mlp("shared_experts", shared_width, text.mlp_bias) if shared_width else None,
    )
