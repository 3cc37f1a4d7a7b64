"""ERNIE 4.5 VL: a tower that sees pictures at their own size, in front of a decoder that has one
bank of experts for text and another for vision."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from inlaid.errors import CheckpointError
from inlaid.layers.decoder import Block, Decoder, DecoderConfig, GatedMlp, Mlp
from inlaid.models.ernie.config import ErnieConfig
from inlaid.models.ernie.experts import banked_mixture
from inlaid.models.ernie.processor import OPTION_NAMES, CanvasProcessor
from inlaid.models.ernie.tower import Tower
from inlaid.models.family import Family
from inlaid.models.model import Model
from inlaid.ops import Precision
from inlaid.weights import Checkpoint, Weights

RENAMED = {
    # Where transformers saves things, or keeps them in memory.
    r"^model\.vision_(model|tower)\.": "vision_model.",
    r"^model\.language_model\.": "model.",
    r"_linear\.fc1\.": "_linear.0.",
    r"_linear\.fc2\.": "_linear.2.",
    r"_linear\.ln\.": "_linear.3.",
    # To the names that `EncoderStack` reads.
    r"\.norm([12])\.": r".layer_norm\1.",
    r"\.attn\.qkv\.": ".self_attn.qkv.",
    r"\.attn\.proj\.": ".self_attn.out_proj.",
}


class Ernie(Family):
    renamed = RENAMED
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "encoder": "bf16"}
    option_names = OPTION_NAMES
    stop_strings = ("<|end_of_sentence|>",)

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        # Paddle's checkpoints have the same config. The index shows them before a shard is fetched.
        if any(name.startswith("ernie.") for name in checkpoint.weight_map()):
            raise CheckpointError(
                f"model {checkpoint.name!r} holds tensors in Paddle's layout, which is not "
                "supported; use the checkpoint whose name ends in -PT"
            )
        self.config = ErnieConfig.read(checkpoint.config)
        self.processor: CanvasProcessor = CanvasProcessor(
            checkpoint, self.config, processor_options
        )

    def build(self, weights: Weights) -> Model:
        tower = Tower(weights.part("encoder"), self.config, self.processor.most_tokens)
        layer = partial(Block, mlp=self._mlp)
        decoder = Decoder(weights.part("decoder"), self.config.text, layer=layer)
        return Model(decoder, {"image": tower, "video": tower})

    def rename(self, name: str) -> str | None:
        return None if "mtp_" in name else super().rename(name)

    def _mlp(self, weights: Weights, config: DecoderConfig, index: int) -> Mlp:
        if index in self.config.experts.layers:
            return banked_mixture(weights, config, self.config.experts)
        return GatedMlp(weights, config, index)
