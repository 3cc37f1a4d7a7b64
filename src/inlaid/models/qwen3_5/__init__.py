"""Qwen3.5: Qwen3-VL's tower, on a decoder in which most layers have linear attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from inlaid.layers.decoder import Decoder, DecoderConfig
from inlaid.models.call_formats import HERMES, PARAMETER_TAGS
from inlaid.models.family import Family
from inlaid.models.model import Model
from inlaid.models.qwen3_5.decoder import HybridLayers
from inlaid.models.qwen3_vl import Qwen3Vl
from inlaid.prompt import ToolCallFormat
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import section, setting


class _Hybrid(Family):
    """What Qwen3.5 is with and without its tower."""

    call_formats: ClassVar[tuple[ToolCallFormat, ...]] = (PARAMETER_TAGS, HERMES)
    stop_strings = ("<|im_end|>", "<|endoftext|>")  # config.json may name only the second.
    norm_offset = 1.0
    layers: HybridLayers

    @property
    def drafts(self) -> bool:
        return self.may_draft and self.layers.states_draft_head

    def with_draft_head(self, model: Model, weights: Weights) -> Model:
        if self.drafts:
            own = weights.part("decoder").with_norm_offset(self.norm_offset)
            model.decoder.draft_head = self.layers.draft_head(own)
        return model

    def rename(self, name: str) -> str | None:
        if name.startswith("mtp."):
            return name if self.drafts else None
        return super().rename(name)


class Qwen35(_Hybrid, Qwen3Vl):
    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.deepstack_blocks = []  # transformers ignores any that the config lists.
        self.embedding = self.embedding if self.headless else None

    @property
    def drafts(self) -> bool:
        return super().drafts and not self.headless

    def read_text(self, config: Mapping[str, Any]) -> DecoderConfig:
        text = section(config, "text_config", required=True)
        tied = any(setting(own, "tie_word_embeddings", False) for own in (config, text))
        has_experts = config["model_type"].endswith("_moe")
        self.layer = self.layers = HybridLayers(text | {"tie_word_embeddings": tied}, has_experts)
        return self.layers.config

    def build(self, weights: Weights) -> Model:
        return self.with_draft_head(super().build(weights), weights)


class Qwen35Text(_Hybrid):
    """A fine-tune without the tower. Its tensors may have kept their longer names."""

    renamed: ClassVar[Mapping[str, str]] = {r"^model\.language_model\.": "model."}

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.layers = HybridLayers(checkpoint.config, "_moe" in checkpoint.config["model_type"])

    def build(self, weights: Weights) -> Model:
        own = weights.part("decoder").with_norm_offset(self.norm_offset)
        decoder = Decoder(own, self.layers.config, layer=self.layers)
        return self.with_draft_head(Model(decoder), weights)

    def rename(self, name: str) -> str | None:
        return None if name.startswith("model.visual.") else super().rename(name)
