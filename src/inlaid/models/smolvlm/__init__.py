"""SmolVLM and Idefics3: a SigLIP tower over square tiles, in front of a Llama decoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from inlaid.layers.decoder import Decoder
from inlaid.models.family import Family
from inlaid.models.llama import decoder_config
from inlaid.models.model import Model
from inlaid.models.smolvlm.processor import OPTION_NAMES, TileProcessor
from inlaid.models.smolvlm.tower import Tower, TowerConfig
from inlaid.ops import Precision
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import section, setting


class SmolVlm(Family):
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "encoder": "int8"}
    option_names = OPTION_NAMES

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        config = checkpoint.config
        tied = setting(config, "tie_word_embeddings", False)
        text = section(config, "text_config", required=True)
        self.text = replace(decoder_config(text), tied_head=tied)
        self.vision = TowerConfig.read(config)
        self.processor = TileProcessor(checkpoint, self.vision, processor_options)

    def build(self, weights: Weights) -> Model:
        tower = Tower(weights.part("encoder").at("model"), self.vision, self.text.width)
        decoder = Decoder(weights.part("decoder"), self.text, body="model.text_model")
        return Model(decoder, {"image": tower, "video": tower})
