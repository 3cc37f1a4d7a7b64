"""Aria: a SigLIP trunk and a cross-attention projector, in front of a Llama with experts."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from inlaid.errors import CheckpointError
from inlaid.models.aria.processor import OPTION_NAMES, CropProcessor
from inlaid.models.aria.text import TextConfig, build_decoder
from inlaid.models.aria.tower import Tower, TowerConfig
from inlaid.models.family import Family
from inlaid.models.model import Model
from inlaid.ops import Precision
from inlaid.weights import Checkpoint, Weights

# To the names that rhymes-ai/Aria is published with. In order.
RENAMED = {
    # transformers' names in memory, which it can also save.
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.language_model\.": "language_model.model.",
    r"^model\.": "",
    r"\.experts\.gate_up_proj$": ".experts.fc1.weight",
    r"\.experts\.down_proj$": ".experts.fc2.weight",
    # The legacy checkpoints, which came with their own code.
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"\.ln_kv\.": ".layer_norm_kv.",
    r"\.ln_ffn\.": ".layer_norm.",
    r"\.ffn\.": ".feed_forward.",
}
NUMBERED_EXPERT = re.compile(r"\.mlp\.experts\.(\w+\.)*\d+\.")


class Aria(Family):
    renamed = RENAMED
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "encoder": "bf16"}
    option_names = OPTION_NAMES
    stop_strings = ("<|im_end|>",)

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self._name = checkpoint.name
        self.text = TextConfig.read(checkpoint.config)
        self.vision = TowerConfig.read(checkpoint.config)
        self.processor = CropProcessor(checkpoint, self.vision, processor_options)
        for name in checkpoint.weight_map():
            self._require_packed(name)  # Before any shard is fetched.

    def build(self, weights: Weights) -> Model:
        tower = Tower(weights.part("encoder"), self.vision, self.text.decoder.width)
        decoder = build_decoder(weights.part("decoder").at("language_model"), self.text)
        return Model(decoder, {"image": tower})

    def rename(self, name: str) -> str | None:
        self._require_packed(name)
        published = super().rename(name)
        return None if published and self._is_unused(published) else published

    def _is_unused(self, name: str) -> bool:
        if block := re.match(r"vision_tower\.encoder\.layers\.(\d+)\.", name):
            return int(block[1]) in self.vision.unused_layers
        if ".shared_experts." in name and name.endswith(".weight"):
            return not self.text.shared  # They are stored even when they are empty.
        # Aria has no such norm. Its conversion to transformers added one, full of zeros.
        return name.startswith("vision_tower.post_layernorm.")

    def _require_packed(self, name: str) -> None:
        if NUMBERED_EXPERT.search(name):
            raise CheckpointError(
                f"model {self._name!r} stores each expert on its own (sequential_mlp), which is "
                "not supported; use a checkpoint with packed experts, such as rhymes-ai/Aria"
            )
