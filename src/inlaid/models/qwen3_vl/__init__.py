"""Qwen3-VL: a tower that sees pictures at their own size, and feeds several layers of a Qwen3."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from inlaid.layers.decoder import Block, Decoder, DecoderConfig, Layer
from inlaid.layers.rotary import RotaryEmbedding, rope_parameters, rotary_from_config
from inlaid.models.call_formats import HERMES
from inlaid.models.family import Family
from inlaid.models.llama import decoder_config
from inlaid.models.model import Model
from inlaid.models.qwen3_vl.embedding import MAX_TOKENS, EmbeddingProcessor, TurnEmbedding
from inlaid.models.qwen3_vl.processor import OPTION_NAMES, CanvasProcessor
from inlaid.models.qwen3_vl.tower import Merger, Tower, TowerConfig, rename_block
from inlaid.models.qwen_embedding import in_body, only_embeds
from inlaid.ops import Buffer as Buffer
from inlaid.ops import Precision
from inlaid.prompt import ToolCallFormat
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import section, setting

# Where they are not Qwen3's.
TEXT_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}


class Qwen3Vl(Family):
    call_formats: ClassVar[tuple[ToolCallFormat, ...]] = (HERMES,)
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "encoder": "bf16"}
    option_names = OPTION_NAMES
    processor: CanvasProcessor
    norm_offset = 0.0  # Of the decoder's RMSNorms.

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        config = checkpoint.config
        vision = section(config, "vision_config", required=True)
        self.embedding, self.headless = TurnEmbedding(), only_embeds(checkpoint)
        self.layer: Callable[[Weights, DecoderConfig, int], Layer] = Block
        self.text = self.read_text(config)
        self.vision = TowerConfig.read(vision)
        self.deepstack_blocks = list(setting(vision, "deepstack_visual_indexes", (8, 16, 24)))
        processor = EmbeddingProcessor if self.headless else CanvasProcessor
        self.processor = processor(checkpoint, self.vision, processor_options)
        if self.headless:
            self.text = replace(self.text, context=min(self.text.context, MAX_TOKENS))
        if (width := setting(vision, "out_hidden_size", self.text.width)) != self.text.width:
            raise ValueError(f"out_hidden_size is {width}, but the text is {self.text.width} wide")

    def read_text(self, config: Mapping[str, Any]) -> DecoderConfig:
        """A relative with other layers also sets `layer` here."""
        return text_config(config, self.headless)

    def build(self, weights: Weights) -> Model:
        visual, width = weights.part("encoder").at("model.visual"), self.text.width
        deepstack = {
            block: Merger(visual.at(f"deepstack_merger_list.{i}"), self.vision, width, joint=True)
            for i, block in enumerate(self.deepstack_blocks)
        }
        merger = Merger(visual.at("merger"), self.vision, width)
        tower = Tower(visual, self.vision, self.processor.longest_span, merger, deepstack)
        head = None if self.headless else "lm_head"
        own = weights.part("decoder").with_norm_offset(self.norm_offset)
        decoder = Decoder(own, self.text, "model.language_model", self.layer, head=head)
        return Model(decoder, {"image": tower, "video": tower})

    def rename(self, name: str) -> str | None:
        stored = in_body(name, self.headless)
        return stored and super().rename(rename_block(stored))


def text_config(config: Mapping[str, Any], headless: bool = False) -> DecoderConfig:
    text = TEXT_DEFAULTS | section(config, "text_config", required=True)
    plain = decoder_config(text, "qwen3", headless)
    rotary = rotary_from_config(text, plain.attention[0].head_size)
    rotary = with_grid_axes(rotary, rope_parameters(text), (24, 20, 20))
    tied = plain.tied_head or setting(config, "tie_word_embeddings", False)
    return replace(plain, positional=rotary, tied_head=tied)


def with_grid_axes(
    rotary: RotaryEmbedding, rope: Mapping[str, Any], usual: Sequence[int]
) -> RotaryEmbedding:
    """Frequencies follow time, row, column, time... until rows and columns have had their share."""
    _, rows, columns = setting(rope, "mrope_section", usual)
    axes = np.zeros(len(rotary.frequencies), np.int64)
    axes[1 : 3 * rows : 3], axes[2 : 3 * columns : 3] = 1, 2
    return replace(rotary, axes=axes)
