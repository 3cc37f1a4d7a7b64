"""SmolVLM and Idefics3."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inlaid.media import Image, Media, Video
from inlaid.prompt import Span
from inlaid.verify.adapter import Inputs, MediaAdapter, hf
from inlaid.verify.frames import with_pillow
from inlaid.weights import Checkpoint


class SmolVlm(MediaAdapter):
    image_processor_class = hf.SmolVLMImageProcessorPil

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        vision = self.config.vision_config
        tile = vision.image_size
        sizes = {"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}}
        tokens = (tile // vision.patch_size // self.config.scale_factor) ** 2
        video = {**sizes, "fps": 1, "num_frames": 64} | self.settings("video")
        self.processor = hf.SmolVLMProcessor(
            self.image_processor_class(**sizes | self.settings("image")),
            self.tokenizer,
            with_pillow(hf.SmolVLMVideoProcessor)(**video),
            checkpoint.read_json("processor_config.json").get("image_seq_len", tokens),
        )

    def part(self, modality: str) -> dict[str, Any]:
        """For video, transformers swaps in a template of its own that writes this text."""
        if modality == "video" and "<video>" not in self.tokenizer.chat_template:
            return {"type": "text", "text": "<video>"}
        return super().part(modality)

    def process(self, item: Media, keywords: dict[str, Any]) -> Inputs:
        if isinstance(item, Image) and item.detail == "low":
            keywords["do_image_splitting"] = False
        elif isinstance(item, Image) and item.max_pixels:
            pictures = self.processor.image_processor
            tile, options = pictures.max_image_size["longest_edge"], dict[str, Any]()
            while True:  # One row or column fewer each time.
                cut = pictures(keywords["images"], return_row_col_info=True, **options)
                if math.prod(grid := (cut.rows[0][0], cut.cols[0][0])) * tile**2 <= item.max_pixels:
                    break
                options = {"size": {"longest_edge": (max(grid) - 1) * tile}}
            keywords |= options
        return super().process(item, keywords)

    def choose_frames(self, item: Video, metadata: Any) -> Sequence[int]:
        return self.processor.video_processor.sample_frames(metadata, item.max_frames, item.fps)

    def values(self, modality: str, spans: Sequence[Span], inputs: Inputs) -> tuple[Tensor, Tensor]:
        tiles = [torch.from_numpy(span.payload.patchify(1)).permute(2, 0, 1) for span in spans]
        return torch.stack(tiles), inputs["pixel_values"][0]


class Idefics3(SmolVlm):
    """Idefics3's processor takes no video, so SmolVLM's is used. It writes the same prompts."""

    image_processor_class = hf.Idefics3ImageProcessorPil
