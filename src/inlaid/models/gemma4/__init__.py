"""Gemma 4: a decoder with local and global layers, and towers for pictures and sound."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from inlaid.models.family import Family
from inlaid.models.gemma4.audio import AudioConfig, AudioTower
from inlaid.models.gemma4.calls import GEMMA
from inlaid.models.gemma4.config import TextConfig
from inlaid.models.gemma4.decoder import GemmaDecoder
from inlaid.models.gemma4.processor import OPTION_NAMES, GemmaProcessor
from inlaid.models.gemma4.vision import VisionConfig, VisionTower
from inlaid.models.model import Encoder, Model
from inlaid.ops import Precision
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import section


class Gemma4(Family):
    call_formats = (GEMMA,)
    # The towers clip their activations, at bounds that were not found for our rounding.
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "encoder": "bf16"}
    option_names = OPTION_NAMES
    stop_strings = ("<turn|>", "<|tool_response>")
    # A model without towers has the shorter names.
    renamed: ClassVar[Mapping[str, str]] = {
        r"^model\.(?=layers|embed_tokens|norm|per_layer)": "model.language_model."
    }
    processor: GemmaProcessor

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        config = checkpoint.config
        is_bare = config["model_type"] == "gemma4_text"
        self.text = TextConfig(config if is_bare else section(config, "text_config", required=True))
        vision, audio = (section(config, f"{name}_config") for name in ("vision", "audio"))
        self.vision = VisionConfig.read(vision) if vision else None
        self.audio = AudioConfig.read(audio) if audio else None
        self.processor = GemmaProcessor(
            checkpoint, self.vision, self.audio, self.text.sees_both_ways, processor_options
        )

    def build(self, weights: Weights) -> Model:
        towers, width = weights.part("encoder").at("model"), self.text.decoder.width
        encoders: dict[str, Encoder] = {}
        longest = self.processor.longest_picture if self.vision else 0
        if self.vision:
            encoders["image"] = encoders["video"] = VisionTower(towers, self.vision, width, longest)
        if self.audio:
            encoders["audio"] = AudioTower(towers, self.audio, width)
        config = replace(self.text.decoder, two_way_tokens=longest * self.text.sees_both_ways)
        media_ids = [placeholder.token_id for placeholder in self.processor.placeholders.values()]
        return Model(GemmaDecoder(weights.part("decoder"), config, self.text, media_ids), encoders)

    def rename(self, name: str) -> str | None:
        renamed = super().rename(name)
        return None if renamed and self.text.is_unused(renamed) else renamed
