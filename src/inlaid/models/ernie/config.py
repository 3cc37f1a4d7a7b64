"""Reads both formats of the config: Baidu's flat one, and transformers' nested one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inlaid.layers.activations import activation_named
from inlaid.layers.decoder import DecoderConfig
from inlaid.layers.encoder import EncoderConfig
from inlaid.layers.rotary import RotaryEmbedding, inverse_frequencies, rope_parameters
from inlaid.models.llama import decoder_config
from inlaid.weights.settings import misfit, section, setting, with_defaults

# Those of the 28B model, which are transformers' defaults.
TEXT_DEFAULTS = {
    "vocab_size": 103_424,
    "hidden_size": 2560,
    "intermediate_size": 12_288,
    "num_hidden_layers": 28,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "use_bias": False,
    "moe_num_experts": 64,
    "moe_intermediate_size": [1536, 512],
    "moe_k": 6,
    "moe_num_shared_experts": 2,
}
SIZE_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads")
EXPERT_KEYS = ("moe_intermediate_size", "moe_k", "moe_num_shared_experts")
MARKERS = {
    "image_start_token_id": 101_304,
    "image_end_token_id": 101_305,
    "video_start_token_id": 101_306,
    "video_end_token_id": 101_307,
}
PATCH_TOKEN = 100_295


@dataclass(frozen=True)
class ExpertsConfig:
    layers: Collection[int]  # The others are dense.
    count: int  # In each bank.
    widths: tuple[int, int]  # Text, vision.
    chosen: int  # For each token.
    shared: int  # The shared MLP is as wide as this many text experts.

    @classmethod
    def read(cls, text: Mapping[str, Any]) -> "ExpertsConfig":
        if text.get("moe_norm_min", 1e-12) != 1e-12:
            raise ValueError("a moe_norm_min other than 1e-12 is not supported")
        count, *others = _by_bank(text, "moe_num_experts")
        if others != [count]:
            raise ValueError("moe_num_experts must be the same for text and vision")
        types = text.get("mlp_layer_types") or ["dense"] + ["sparse"] * text["num_hidden_layers"]
        if not isinstance(types, list):
            raise ValueError(misfit("mlp_layer_types", types, "a list"))
        text_width, vision_width = text["moe_intermediate_size"]
        return cls(
            layers={index for index, kind in enumerate(types) if kind == "sparse"},
            count=count,
            widths=(text_width, vision_width),
            chosen=text["moe_k"],
            shared=text["moe_num_shared_experts"],
        )


@dataclass(frozen=True)
class VisionConfig:
    encoder: EncoderConfig
    patch_size: int
    merge: int  # Squares of this many patches a side become one token.
    frames: int  # How many make one grid of tokens: 2, or 1 without the temporal stage.
    rotary_base: float

    @classmethod
    def read(cls, vision: Mapping[str, Any]) -> "VisionConfig":
        encoder = EncoderConfig(
            width=setting(vision, "hidden_size", 1280),
            mlp_width=setting(vision, "intermediate_size", 5120),
            layers=setting(vision, "depth", 32),
            heads=setting(vision, "num_heads", 16),
            eps=setting(vision, "rms_norm_eps", 1e-6),
            activation=activation_named(setting(vision, "hidden_act", "quick_gelu")),
            fused_qkv=True,
        )
        if (frames := setting(vision, "temporal_merge_size", 2)) not in (1, 2):
            raise ValueError(f"frames are merged in pairs, not {frames} at a time")
        base = rope_parameters(vision)["rope_theta"]
        sizes = setting(vision, "patch_size", 14), setting(vision, "spatial_merge_size", 2)
        return cls(encoder, *sizes, frames, base)


@dataclass(frozen=True)
class ErnieConfig:
    text: DecoderConfig
    experts: ExpertsConfig
    vision: VisionConfig
    image_token_id: int
    video_token_id: int
    marker_ids: tuple[int, ...]  # Around pictures and videos. They go to the vision experts too.

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "ErnieConfig":
        if config["model_type"] == "ernie4_5_moe_vl":
            config = nested(config)
        text = TEXT_DEFAULTS | section(config, "text_config", required=True)
        text = with_defaults(text, {key: TEXT_DEFAULTS[key] for key in EXPERT_KEYS})
        return cls(
            text=_decoder(text, tied=setting(config, "tie_word_embeddings", True)),
            experts=ExpertsConfig.read(text),
            vision=VisionConfig.read(section(config, "vision_config", required=True)),
            image_token_id=setting(config, "image_token_id", PATCH_TOKEN),
            video_token_id=setting(config, "video_token_id", 103_367),
            marker_ids=tuple(setting(config, name, default) for name, default in MARKERS.items()),
        )


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Baidu's config in transformers' format. A `temporal_merge_size` of 1, which transformers
    cannot run, stands for the lack of a temporal stage."""
    text = {name: flat.get(name, default) for name, default in TEXT_DEFAULTS.items()}
    text |= {
        name: flat[name] for name in ("head_dim", "hidden_act", "moe_norm_min") if flat.get(name)
    }
    text = with_defaults(text, {key: TEXT_DEFAULTS[key] for key in SIZE_KEYS})
    layers, interval = text["num_hidden_layers"], setting(flat, "moe_layer_interval", 1)
    first = min(_by_bank(flat, "moe_layer_start_index"))
    last = max(_by_bank(flat, "moe_layer_end_index", -1))
    sparse = range(first, layers if last == -1 else last + 1)
    if len(counts := {*_by_bank(text, "moe_num_experts")}) == 1:
        (text["moe_num_experts"],) = counts

    rope = section(flat, "rope_scaling")
    pairs = (text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]) // 2
    time = setting(flat, "freq_allocation", 20)
    kind = rope.get("rope_type", rope.get("type", "default"))
    text |= {
        "moe_num_shared_experts": flat.get("moe_num_shared_experts") or 0,
        "mlp_layer_types": [
            "sparse" if i in sparse and (i + 1) % interval == 0 else "dense" for i in range(layers)
        ],
        "rope_parameters": {
            "rope_type": "default" if kind == "mrope" else kind,
            "rope_theta": text.pop("rope_theta"),
            "mrope_section": rope.get("mrope_section") or [(pairs - time) // 2] * 2 + [time],
        },
    }

    tower = section(flat, "vision_config", required=True)
    width = setting(tower, "embed_dim" if tower.get("embed_dim") else "hidden_size", 1280)
    temporal = setting(flat, "use_temporal_conv", True)
    vision: dict[str, Any] = {
        name: tower[name]
        for name in ("depth", "num_heads", "patch_size", "hidden_act")
        if name in tower
    }
    vision |= {
        "hidden_size": width,
        "intermediate_size": int(width * setting(tower, "mlp_ratio", 4.0)),
        "spatial_merge_size": flat.get("spatial_conv_size", tower.get("spatial_merge_size", 2)),
        "temporal_merge_size": flat.get("temporal_conv_size", 2) if temporal else 1,
    }
    patch_token = setting(flat, "im_patch_id", PATCH_TOKEN)
    return {
        "model_type": "ernie4_5_vl_moe",
        "text_config": text,
        "vision_config": vision,
        "image_token_id": patch_token,
        "video_token_id": patch_token,
        "tie_word_embeddings": flat.get("tie_word_embeddings", True),
        **{name: flat.get(name, default) for name, default in MARKERS.items()},
    }


def _decoder(text: Mapping[str, Any], tied: bool) -> DecoderConfig:
    bias, rope = setting(text, "use_bias", False), rope_parameters(text)
    if (kind := rope["rope_type"]) not in ("default", "mrope"):
        raise ValueError(f"the rotary scaling {kind!r} is not supported")
    plain = decoder_config({**text, "attention_bias": bias, "mlp_bias": bias}, "llama")
    size = plain.attention[0].head_size
    rows, columns, time = shares = setting(rope, "mrope_section", [22, 22, 20])
    if rows != columns or 2 * sum(shares) != size:
        raise ValueError(f"mrope_section {shares} does not fit heads of {size} channels")
    # Positions are (time, row, column). From the highest frequency down, rows and columns
    # alternate. Time gets the lowest.
    axes = np.array([1, 2] * rows + [0] * time)
    frequencies = inverse_frequencies(size, rope["rope_theta"])
    return replace(
        plain,
        attention=[replace(layer, rotates_neighbours=True) for layer in plain.attention],
        positional=RotaryEmbedding(frequencies, axes=axes),
        tied_head=tied,
    )


def _by_bank(config: Mapping[str, Any], key: str, default: int = 0) -> list[int]:
    """A setting for each bank of experts. Baidu's config may give one value for both."""
    value = config.get(key)
    return value if isinstance(value, list) else [setting(config, key, default)] * 2
