"""Qwen3 and Qwen3-VL with experts, whose mixture Qwen3.5 has too."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from inlaid.layers.decoder import Block, Decoder, DecoderConfig, GatedMlp, Mlp
from inlaid.layers.feedforward import Feedforward
from inlaid.layers.mixture import Bank, Mixture, stored_experts
from inlaid.models.call_formats import HERMES, PARAMETER_TAGS
from inlaid.models.family import Family
from inlaid.models.llama import decoder_config
from inlaid.models.model import Model
from inlaid.models.qwen3_vl import Qwen3Vl, text_config
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import section, with_defaults

EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "shared_expert_intermediate_size": 0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
# Where they are not the dense models'.
TEXT_DEFAULTS = {"hidden_size": 2048, "num_hidden_layers": 24, "head_dim": 0}


class QwenMixture:
    """Builds each layer's MLP. `packed` says whether experts are published in two tensors."""

    def __init__(self, text: Mapping[str, Any], packed: bool) -> None:
        if "num_local_experts" in text:  # As transformers saves it.
            text = {**text, "num_experts": text["num_local_experts"]}
        self._config = with_defaults(text, EXPERTS, ["mlp_only_layers"])
        self._packed = packed

    def __call__(self, weights: Weights, config: DecoderConfig, index: int) -> Mlp:
        settings, own, width = self._config, weights.at("mlp"), config.width
        is_dense = index in (settings["mlp_only_layers"] or ())
        if is_dense or (index + 1) % settings["decoder_sparse_step"]:
            return GatedMlp(weights, config, index)
        count, hidden = settings["num_experts"], settings["moe_intermediate_size"]
        bank = Bank(
            weights,
            own.source("gate.weight", count, width),
            *stored_experts(own.at("experts"), count, width, hidden, self._packed),
            chosen=settings["num_experts_per_tok"],
            activation=config.activation,
        )
        norm = weights.rms_norm("post_attention_layernorm", width, config.eps)
        if not (hidden := settings["shared_expert_intermediate_size"]):
            return Mixture(norm, [bank])
        shared = Feedforward.gated(own.at("shared_expert"), width, hidden, config.activation)
        return Mixture(norm, [bank], shared, own.exact().linear({"shared_expert_gate": 1}, width))


class Qwen3Moe(Family):
    call_formats = (PARAMETER_TAGS, HERMES)

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        config = TEXT_DEFAULTS | {"num_key_value_heads": 4} | checkpoint.config
        if not config.get("norm_topk_prob"):
            raise ValueError("norm_topk_prob must be true, as it is in the published models")
        # Unlike in the dense models, a window applies to every layer.
        self.config = decoder_config(config | {"max_window_layers": 0}, "qwen3")
        self._mixture = QwenMixture(config, packed=False)

    def build(self, weights: Weights) -> Model:
        layer = partial(Block, mlp=self._mixture)
        return Model(Decoder(weights.part("decoder"), self.config, layer=layer))


class Qwen3VlMoe(Qwen3Vl):
    def read_text(self, config: Mapping[str, Any]) -> DecoderConfig:
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
        text = TEXT_DEFAULTS | heads | section(config, "text_config", required=True)
        self.layer = partial(Block, mlp=QwenMixture(text, packed=True))
        # Here the outer config alone says whether the head is tied.
        text["tie_word_embeddings"] = False
        return text_config({**config, "text_config": text}, self.headless)
