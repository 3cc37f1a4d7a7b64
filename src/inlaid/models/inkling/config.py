"""Inkling's config, as published or as transformers saves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.activations import activation_named
from inlaid.layers.decoder import AttentionConfig, DecoderConfig
from inlaid.weights.settings import section, setting, with_defaults

DEFAULTS = {
    "vocab_size": 201_024,
    "hidden_size": 6144,
    "num_hidden_layers": 66,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 16,
    "swa_head_dim": 128,
    "sliding_window_size": 512,
    "d_rel": 16,
    "rel_extent": 1024,
    "log_scaling_alpha": 0.1,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "conv_kernel_size": 4,
    "intermediate_size": 24_576,
    "moe_intermediate_size": 3072,
    "hidden_act": "silu",
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "route_scale": 8.0,
    "logits_mup_width_multiplier": 24.0,
    "layer_types": [],
    "mlp_layer_types": [],
    "dense_mlp_idx": 0,
    "dense_intermediate_size": 0,
    "unpadded_vocab_size": 0,
    "log_scaling_n_floor": 0.0,
}
NULLABLE = (
    *("layer_types", "mlp_layer_types", "dense_mlp_idx", "dense_intermediate_size"),
    *("moe_intermediate_size", "unpadded_vocab_size", "log_scaling_n_floor"),
)
MAX_TAPS = 16


@dataclass(frozen=True)
class LogGain:
    """A factor on the attention scores of layers without a window, which grows with position."""

    floor: int | None
    alpha: float

    def __call__(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.float32]]:
        stretch = (np.asarray(positions, np.float32) + 1) / (self.floor or float("inf"))
        return (1 + self.alpha * np.log(np.maximum(stretch, 1)),)


@dataclass(frozen=True)
class VisionConfig:
    patch_size: int
    frames: int  # A still is repeated this often.
    layers: int

    @classmethod
    def read(cls, vision: Mapping[str, Any]) -> "VisionConfig":
        return cls(
            patch_size=setting(vision, "patch_size", 40),
            frames=setting(vision, "temporal_patch_size", 2),
            layers=setting(vision, "n_layers", setting(vision, "num_hidden_layers", 4)),
        )


@dataclass(frozen=True)
class AudioConfig:
    mels: int
    levels: int

    @classmethod
    def read(cls, audio: Mapping[str, Any]) -> "AudioConfig":
        return cls(setting(audio, "n_mel_bins", 80), setting(audio, "mel_vocab_size", 16))


@dataclass(frozen=True)
class InklingConfig:
    decoder: DecoderConfig
    dense: Sequence[bool]  # By layer.
    expert_width: int
    routed: int  # The experts to choose from.
    chosen: int  # How many of them each token uses.
    shared: int  # The experts that every token uses.
    route_scale: float
    taps: int  # The kernel size of the short convolutions.
    relative_width: int  # The values of each head from which its bias by distance is made.
    relative_extent: int  # The distances that have a bias, in layers without a window.
    vision: VisionConfig | None
    audio: AudioConfig | None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "InklingConfig":
        text = with_defaults(section(config, "text_config", required=True), DEFAULTS, NULLABLE)
        layers = range(text["num_hidden_layers"])
        # `intermediate_size` is an expert's width in a published config, which gives the dense
        # layers' width apart. In transformers' config it is the dense layers' width.
        dense_width = text["dense_intermediate_size"]
        expert_key = "intermediate_size" if dense_width else "moe_intermediate_size"
        sliding = text.get("local_layer_ids")
        if kinds := text["layer_types"]:
            sliding = [i for i in layers if kinds[i] == "hybrid_sliding"]
        elif sliding is None:
            sliding = [i for i in layers if i % 6 != 5]
        kinds, first_sparse = text["mlp_layer_types"], text["dense_mlp_idx"] or 0
        taps = setting(text, "sconv_kernel_size", text["conv_kernel_size"])
        if not 2 <= taps <= MAX_TAPS:
            raise ValueError(f"a convolution must have 2 to {MAX_TAPS} taps, not {taps}")

        def attention(prefix: str, window: int | None) -> AttentionConfig:
            heads, kv_heads, size = (
                text[prefix + key]
                for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
            )
            return AttentionConfig(heads, kv_heads, size, window, scale=1 / size)

        local, full = attention("swa_", text["sliding_window_size"]), attention("", None)
        vision, audio = _tower(config, "vision_config"), _tower(config, "audio_config")
        return cls(
            decoder=DecoderConfig(
                vocab_size=text["vocab_size"],
                unpadded_vocab_size=text["unpadded_vocab_size"] or None,
                context=setting(text, "model_max_length", text["max_position_embeddings"]),
                width=text["hidden_size"],
                mlp_width=dense_width or text["intermediate_size"],
                attention=[local if i in sliding else full for i in layers],
                positional=LogGain(text["log_scaling_n_floor"], text["log_scaling_alpha"]),
                eps=text["rms_norm_eps"],
                activation=activation_named(text["hidden_act"]),
                embedding_norm=True,
                logit_scale=1 / text["logits_mup_width_multiplier"],
            ),
            dense=[kinds[i] == "dense" if kinds else i < first_sparse for i in layers],
            expert_width=setting(text, expert_key, 0),
            routed=text["n_routed_experts"],
            chosen=text["num_experts_per_tok"],
            shared=text["n_shared_experts"],
            route_scale=text["route_scale"],
            taps=taps,
            relative_width=text["d_rel"],
            relative_extent=text["rel_extent"],
            vision=None if vision is None else VisionConfig.read(vision),
            audio=None if audio is None else AudioConfig.read(audio),
        )


def _tower(config: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    """A tower's section, or None if that is missing or its `decoder_dmodel` is null."""
    own = section(config, name)
    return None if config.get(name) is None or own.get("decoder_dmodel", True) is None else own
