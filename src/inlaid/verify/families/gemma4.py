"""Gemma 4."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from inlaid.errors import InputError
from inlaid.media import Audio, Media, Video
from inlaid.prompt import Span
from inlaid.verify.adapter import Inputs, MediaAdapter, hf
from inlaid.verify.frames import with_pillow
from inlaid.weights import Checkpoint

MOST_SAMPLES = 480_000


class _VideoProcessor(with_pillow(hf.Gemma4VideoProcessor)):  # type: ignore[misc]
    def aspect_ratio_preserving_resize(self, video: Tensor, resample: Any, **sizes: int) -> Tensor:
        """This processor calls torchvision itself, and not its own `resize`."""
        height, width = get_aspect_ratio_preserving_size(*video.shape[-2:], **sizes)
        return self.resize(video, SizeDict(height=height, width=width), resample)


class Gemma4(MediaAdapter):
    named_tokens: ClassVar[Mapping[str, str]] = {
        **{"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
        **{"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        vision, audio = self.config.vision_config, self.config.audio_config
        shared = {
            name: getattr(vision, name) for name in ("patch_size", "pooling_kernel_size") if vision
        }
        self.processor = hf.Gemma4Processor(
            hf.Gemma4AudioFeatureExtractor(audio.subsampling_conv_channels[0] if audio else 128),
            hf.Gemma4ImageProcessorPil(**shared | self.settings("image")),
            self.tokenizer,
            _VideoProcessor(**shared | self.settings("video")),
        )

    def process(self, item: Media, keywords: dict[str, Any]) -> Inputs:
        if getattr(item, "max_pixels", None):
            raise InputError("transformers has no max_pixels for this model; leave it out")
        if isinstance(item, Audio) and len(keywords["audio"][0]) > MOST_SAMPLES:
            raise InputError(
                "transformers hears only 30 seconds with this model; give a shorter sound"
            )
        if getattr(item, "detail", None) == "low":
            keywords["max_soft_tokens"] = 70
        return super().process(item, keywords | {"padding": False})

    def choose_frames(self, item: Video, metadata: Any) -> Sequence[int]:
        videos, total = self.processor.video_processor, metadata.total_num_frames
        wanted = int(total / metadata.fps * item.fps) if item.fps else videos.num_frames
        return videos.sample_frames(metadata, max(1, min(wanted, item.max_frames or wanted, total)))

    def values(self, modality: str, spans: Sequence[Span], inputs: Inputs) -> tuple[Tensor, Tensor]:
        if modality == "audio":
            theirs = inputs["input_features"][inputs["input_features_mask"]]
            return torch.from_numpy(spans[0].payload), theirs
        ours = []
        for canvas in (span.payload for span in spans):
            patches = canvas.frames[0].patchify(canvas.patch_size)
            ours.append(patches.reshape(-1, 3, canvas.patch_size**2).swapaxes(1, 2))
        is_real = inputs[f"{modality}_position_ids"][..., 0] >= 0
        theirs = inputs["pixel_values" + "_videos" * (modality == "video")][is_real]
        return torch.from_numpy(np.concatenate(ours)).flatten(1), 2 * theirs - 1
