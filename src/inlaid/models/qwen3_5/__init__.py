"""Qwen3.5: Qwen3-VL's tower, on a decoder in which most layers have linear attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from inlaid.layers.decoder import Decoder, DecoderConfig
from inlaid.models.call_formats import HERMES, PARAMETER_TAGS
from inlaid.models.family import Family
from inlaid.models.model import Model
from inlaid.models.qwen3_5.decoder import HybridLayers
from inlaid.models.qwen3_vl import Qwen3Vl
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import section, setting

CALL_FORMATS = (PARAMETER_TAGS, HERMES)
# config.json may name only the second as the end.
ENDINGS = ("<|im_end|>", "<|endoftext|>")
DRAFT_HEAD = "mtp."


class Qwen35(Qwen3Vl):
    call_formats = CALL_FORMATS
    stop_strings = ENDINGS
    norm_offset = 1.0

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.deepstack_blocks = []  # transformers ignores any that the config lists.
        self.embedding = self.embedding if self.headless else None

    def read_text(self, config: Mapping[str, Any]) -> DecoderConfig:
        text = section(config, "text_config", required=True)
        tied = any(setting(own, "tie_word_embeddings", False) for own in (config, text))
        has_experts = config["model_type"].endswith("_moe")
        self.layer = layers = HybridLayers(text | {"tie_word_embeddings": tied}, has_experts)
        return layers.config

    def rename(self, name: str) -> str | None:
        return None if name.startswith(DRAFT_HEAD) else super().rename(name)


class Qwen35Text(Family):
    """A fine-tune without the tower. Its tensors may have kept their longer names."""

    call_formats = CALL_FORMATS
    stop_strings = ENDINGS
    renamed: ClassVar[Mapping[str, str]] = {r"^model\.language_model\.": "model."}

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.layers = HybridLayers(checkpoint.config, "_moe" in checkpoint.config["model_type"])

    def build(self, weights: Weights) -> Model:
        own = weights.part("decoder").with_norm_offset(Qwen35.norm_offset)
        return Model(Decoder(own, self.layers.config, layer=self.layers))

    def rename(self, name: str) -> str | None:
        return None if name.startswith((DRAFT_HEAD, "model.visual.")) else super().rename(name)
