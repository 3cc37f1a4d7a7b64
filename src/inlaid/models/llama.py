"""Llama, Qwen2 and Qwen3: alone, or as the text half of another family."""

from collections.abc import Mapping
from typing import Any

from inlaid.layers.activations import activation_named
from inlaid.layers.decoder import AttentionConfig, Decoder, DecoderConfig
from inlaid.layers.rotary import rotary_from_config
from inlaid.models.family import Family, Model
from inlaid.models.qwen_embedding import TextEmbedding, in_body, only_embeds
from inlaid.weights import Checkpoint, Weights

# Published configs leave out values that equal their architecture's defaults.
_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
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


def decoder_config(published: Mapping[str, Any], kind: str | None = None) -> DecoderConfig:
    """`kind` overrides the config's own type, for a family that shares its keys."""
    kind = kind or published.get("model_type", "llama")
    if kind not in DEFAULTS:
        raise ValueError(f"the text architecture {kind!r} is not supported")
    config = {**DEFAULTS[kind], **published}
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    biased = kind != "qwen2" and config.get("attention_bias", False)

    def window_of(layer: int) -> int | None:
        if not config.get("use_sliding_window"):
            return None
        types = config.get("layer_types")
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
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=head_size,
                window=window_of(layer),
                qkv_bias=biased or kind == "qwen2",
                out_bias=biased,
                qk_norm=kind == "qwen3",
            )
            for layer in range(config["num_hidden_layers"])
        ],
        positional=rotary_from_config(config, head_size),
        eps=float(config["rms_norm_eps"]),
        activation=activation_named(config["hidden_act"]),
        mlp_bias=config.get("mlp_bias", False),
        tied_head=config.get("tie_word_embeddings", False),
    )


class Llama(Family):
    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.config = decoder_config(checkpoint.config)
        self.headless = False
        if checkpoint.config.get("model_type") == "qwen3":
            self.embedding, self.headless = TextEmbedding(checkpoint), only_embeds(checkpoint)

    def build(self, weights: Weights) -> Model:
        head = None if self.headless else "lm_head"
        return Model(Decoder(weights.part("decoder"), self.config, head=head))

    def rename(self, name: str) -> str | None:
        stored = in_body(name, self.headless) if self.embedding else name
        return stored and super().rename(stored)
