"""SigLIP's configs. The published ones leave out values that equal the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inlaid.layers.encoder import EncoderConfig
from inlaid.models.siglip.trunk import TrunkConfig
from inlaid.weights.settings import setting

DEFAULTS = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}


def trunk_config(vision: Mapping[str, Any]) -> TrunkConfig:
    if not vision.get("vision_use_head", True):
        raise ValueError("its picture tower has no head, and so makes no vector")
    return TrunkConfig.read({**DEFAULTS, **vision})


@dataclass(frozen=True)
class TextConfig:
    encoder: EncoderConfig
    vocab_size: int
    length: int  # Every text is padded to this many tokens.
    outputs: int

    @classmethod
    def read(cls, text: Mapping[str, Any]) -> "TextConfig":
        encoder = trunk_config(text).encoder  # The blocks have the same keys and defaults.
        return cls(
            encoder,
            vocab_size=setting(text, "vocab_size", 32_000),
            length=setting(text, "max_position_embeddings", 64),
            outputs=text.get("projection_size") or encoder.width,
        )
