"""Whisper: an encoder of 30 seconds at a time, and a decoder with cross-attention to it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from inlaid.models.family import Family
from inlaid.models.model import Model
from inlaid.models.whisper.decoder import SpeechDecoder, alignment_heads, decoder_config
from inlaid.models.whisper.tower import Tower
from inlaid.models.whisper.transcriber import WhisperTranscriber
from inlaid.models.whisper.trunk import TrunkConfig, renamed_blocks
from inlaid.ops import Precision
from inlaid.prompt import Placeholder
from inlaid.weights import Checkpoint, Weights


class Whisper(Family):
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "encoder": "int8"}
    renamed = renamed_blocks(r"^model\.encoder\.layers")
    abilities = ("transcribe",)

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.sound = TrunkConfig.read(checkpoint.config)
        self.text = decoder_config(checkpoint.config)
        self.processor.placeholders = {"audio": Placeholder("<|audio|>", 0)}
        self._heads = alignment_heads(checkpoint.read_json("generation_config.json"), self.text)
        self.transcriber = WhisperTranscriber(checkpoint, self.text)

    def build(self, weights: Weights) -> Model:
        tower = Tower(weights.part("encoder").at("model.encoder"), self.sound, self.text)
        return Model(
            SpeechDecoder(weights.part("decoder"), self.text, self._heads), {"audio": tower}
        )
