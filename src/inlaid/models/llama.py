"""Llama, Qwen2 and Qwen3: alone, or as the text half of another family."""

from collections.abc import Mapping
from typing import Any

from inlaid.layers.activations import activation_named
from inlaid.layers.decoder import AttentionConfig, Decoder, DecoderConfig
from inlaid.layers.rotary import rotary_from_config
from inlaid.models.call_formats import GRANITE, HERMES, LLAMA3, PARAMETER_TAGS
from inlaid.models.family import Family
from inlaid.models.model import Model
from inlaid.models.qwen_embedding import TextEmbedding, in_body, only_embeds
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import with_defaults

# Published configs leave out values that equal their architecture's defaults.
_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "num_key_value_heads": 0,  # As many as there are heads.
    "head_dim": 0,  # The width, divided among the heads.
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
    "use_sliding_window": False,
    "layer_types": [],
    "is_causal": True,
}
_QWEN = _COMMON | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _COMMON
    | {"vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
NULLABLE = (
    *("num_key_value_heads", "head_dim", "is_causal"),
    *("layer_types", "sliding_window", "max_window_layers"),
)


def decoder_config(
    published: Mapping[str, Any], kind: str | None = None, headless: bool = False
) -> DecoderConfig:
    """`kind` overrides the config's own type, for a family that shares its keys."""
    kind = kind or published.get("model_type", "llama")
    if str(kind) not in DEFAULTS:
        raise ValueError(f"the text architecture {kind!r} is not supported")
    config = with_defaults(published, DEFAULTS[kind], NULLABLE)
    causal = config["is_causal"] is not False
    if not causal and (config["use_sliding_window"] or not headless):
        raise ValueError("is_causal is false, which only a model for vectors with no window can be")
    heads = config["num_attention_heads"]
    head_size = config["head_dim"] or config["hidden_size"] // heads
    biased = kind != "qwen2" and config["attention_bias"]

    def window_of(layer: int) -> int | None:
        if not config["use_sliding_window"]:
            return None
        types = config["layer_types"]
        slides = (
            types[layer] == "sliding_attention" if types else layer >= config["max_window_layers"]
        )
        return config["sliding_window"] if slides else None

    return DecoderConfig(
        vocab_size=config["vocab_size"],
        context=config["max_position_embeddings"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        attention=[
            AttentionConfig(
                heads=heads,
                kv_heads=config["num_key_value_heads"] or heads,
                head_size=head_size,
                window=window_of(layer),
                qkv_bias=biased or kind == "qwen2",
                out_bias=biased,
                qk_norm=kind == "qwen3",
            )
            for layer in range(config["num_hidden_layers"])
        ],
        positional=rotary_from_config(config, head_size),
        eps=config["rms_norm_eps"],
        activation=activation_named(config["hidden_act"]),
        mlp_bias=config["mlp_bias"],
        tied_head=config["tie_word_embeddings"],
        causal=causal,
    )


class Llama(Family):
    call_formats = (PARAMETER_TAGS, HERMES, GRANITE, LLAMA3)

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.headless = False
        if checkpoint.config.get("model_type") == "qwen3":
            self.embedding, self.headless = TextEmbedding(checkpoint), only_embeds(checkpoint)
        self.config = decoder_config(checkpoint.config, headless=self.headless)

    def build(self, weights: Weights) -> Model:
        head = None if self.headless else "lm_head"
        return Model(Decoder(weights.part("decoder"), self.config, head=head))

    def rename(self, name: str) -> str | None:
        stored = in_body(name, self.headless) if self.embedding else name
        return stored and super().rename(stored)
