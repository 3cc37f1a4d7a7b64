"""Where Inkling keeps its MLPs.

In the published files, the rows of gate and up alternate in one tensor. transformers separates
them when it loads, and can save them that way too.
"""

from inlaid.layers.feedforward import Feedforward
from inlaid.layers.mixture import Bank
from inlaid.models.inkling.config import InklingConfig
from inlaid.weights import Source, Weights


def dense_mlp(weights: Weights, config: InklingConfig) -> Feedforward:
    width, hidden = config.decoder.width, config.decoder.mlp_width
    if weights.has("gate_proj.weight"):
        up = weights.column_parallel().linear(
            {"gate_proj": hidden, "up_proj": hidden}, width, gated=True
        )
    else:
        rows = weights.source("w13_dn.weight", 2 * hidden, width).evens_then_odds(2 * hidden)
        parts = map(weights.known_as, ("gate_proj.weight", "up_proj.weight"), rows.halves())
        up = weights.column_parallel().pack(*parts, gated=True)
    down = weights.row_parallel().linear(
        {"w2_md": width}, hidden, scale=weights.number("global_scale")
    )
    return Feedforward(weights, up, down, config.decoder.activation)


def expert_bank(weights: Weights, config: InklingConfig) -> Bank:
    width, hidden = config.decoder.width, config.expert_width

    def routed(name: str, *shape: int) -> list[Source]:
        return weights.source(f"experts.{name}", config.routed, *shape).unstacked()

    def shared(name: str, *shape: int) -> list[Source]:
        count = config.shared
        return weights.source(f"shared_experts.{name}", count, *shape).unstacked() if count else []

    ups: list[tuple[Source, ...]]
    if weights.has("experts.gate_up_proj"):
        ups = [(both,) for both in routed("gate_up_proj", 2 * hidden, width)]
        ups += zip(
            shared("gate_proj", hidden, width), shared("up_proj", hidden, width), strict=True
        )
    else:
        interleaved = routed("w13_weight", 2 * hidden, width)
        interleaved += shared("shared_w13_weight", 2 * hidden, width)
        ups = [(rows.evens_then_odds(2 * hidden),) for rows in interleaved]
    downs = routed("w2_weight", width, hidden) + shared("shared_w2_weight", width, hidden)

    return Bank(
        weights,
        weights.source("gate.weight", config.routed + config.shared, width),
        ups,
        downs,
        chosen=config.chosen,
        activation=config.decoder.activation,
        scores="sigmoid",
        bias=weights.tensor("gate.bias", config.routed),
        shared=config.shared,
        scale=config.route_scale * weights.number("gate.global_scale"),
    )
