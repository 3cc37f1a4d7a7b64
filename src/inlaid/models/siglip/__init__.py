"""SigLIP: a tower for pictures and one for text, which meet in one space. It has no decoder."""

from collections.abc import Mapping
from typing import Any, ClassVar

from inlaid.layers.decoder import BareDecoder as BareDecoder
from inlaid.layers.decoder import DecoderConfig as DecoderConfig
from inlaid.models.family import Family
from inlaid.models.model import Encoder, EncoderModel
from inlaid.models.siglip.config import TextConfig, trunk_config
from inlaid.models.siglip.processor import OPTION_NAMES, FrameProcessor, PartsEmbedding
from inlaid.models.siglip.towers import PictureTower, TextTower
from inlaid.ops import Precision
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import section

MAX_PARTS = 256  # Of one joint vector.


class Siglip(Family):
    precisions: ClassVar[Mapping[str, Precision]] = {"encoder": "int8", "text": "int8"}
    option_names = OPTION_NAMES

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.text = TextConfig.read(section(checkpoint.config, "text_config"))
        self.vision = trunk_config(section(checkpoint.config, "vision_config"))
        if self.text.outputs != self.vision.encoder.width:
            raise ValueError("its towers' vectors differ in width")
        self.processor = FrameProcessor(checkpoint, self.vision, processor_options)
        self.embedding = PartsEmbedding(checkpoint, self.text, self.vision)

    def build(self, weights: Weights) -> EncoderModel:
        pictures = PictureTower(weights.part("encoder").at("vision_model"), self.vision)
        text = TextTower(weights.part("text").at("text_model"), self.text)
        towers: dict[str, Encoder] = {"image": pictures, "video": pictures, "text": text}
        return EncoderModel(weights.ops, towers, self.text.outputs, MAX_PARTS)

    def rename(self, name: str) -> str | None:
        """Skips the scale and bias that turn a cosine into a probability."""
        return None if name in ("logit_scale", "logit_bias") else name
