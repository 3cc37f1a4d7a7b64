"""Aria, and its legacy checkpoints, which came with code of their own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from inlaid.media import Image, Media
from inlaid.prompt import Span
from inlaid.verify.adapter import Inputs, MediaAdapter, hf
from inlaid.weights import Checkpoint

SMALL, LARGE = 490, 980


class Aria(MediaAdapter):
    renamed: ClassVar[Mapping[str, str]] = {
        r"vision_tower\.vision_model\.": "vision_tower.",
        r"\.ln_kv\.": ".layer_norm_kv.",
        r"\.ln_ffn\.": ".layer_norm.",
        r"\.ffn\.": ".feed_forward.",
    }
    unused = r"vision_tower\.post_layernorm"
    named_tokens: ClassVar[Mapping[str, str]] = {"image_token": "<|img|>"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        patch, queries = (
            self.config.vision_config.patch_size,
            self.config.projector_patch_to_query_dict,
        )
        self.processor = hf.AriaProcessor(
            hf.AriaImageProcessorPil(**self.settings("image")),
            self.tokenizer,
            size_conversion={side: queries.get((side // patch) ** 2) for side in (SMALL, LARGE)},
        )

    def read_config(self, stored: dict[str, Any]) -> Any:
        text, vision = stored["text_config"], stored["vision_config"]
        text["model_type"], vision["model_type"] = "aria_text", "idefics3_vision"
        if width := text.get("moe_intermediate_size"):
            text["intermediate_size"] = width
        return super().read_config(stored)

    def scaled(self, logits: Tensor) -> Tensor:
        scale = self.checkpoint.config.get("logit_scale")
        return logits if scale is None else logits * float(scale)

    def process(self, item: Media, keywords: dict[str, Any]) -> Inputs:
        assert isinstance(item, Image)
        pictures = self.processor.image_processor
        limit = 0 if item.detail == "low" else item.max_pixels or math.inf
        allowed = [size for size in pictures.split_resolutions if math.prod(size) <= limit]
        # Left unsaid, these are the processor's defaults and not the checkpoint's.
        keywords |= {"max_image_size": pictures.max_image_size, "split_image": False}
        if pictures.split_image and allowed:
            split = {"split_image": True, "split_resolutions": allowed}
            return super().process(item, keywords | split)
        inputs = super().process(item, keywords)
        if inputs["pixel_mask"].sum() <= limit:
            return inputs
        return super().process(item, keywords | {"max_image_size": SMALL})

    def values(self, modality: str, spans: Sequence[Span], inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Compares `[pixels, 3]` of the patches that hold the picture; the others are masked."""
        patch, theirs = self.config.vision_config.patch_size, []
        for canvas, mask in zip(inputs["pixel_values"], inputs["pixel_mask"], strict=True):
            height, width = (
                min(math.ceil(line.sum() / patch), len(line) // patch) * patch
                for line in (mask[:, 0], mask[0])
            )
            theirs.append(canvas[:, :height, :width].flatten(1).T)
        ours = [torch.from_numpy(span.payload.pixels.patchify(1)).flatten(0, 1) for span in spans]
        return torch.cat(ours), torch.cat(theirs)
