"""Qwen3-VL."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inlaid.media import Media, Video
from inlaid.prompt import Span
from inlaid.verify.adapter import Inputs, MediaAdapter, area_limit, hf
from inlaid.verify.frames import with_pillow
from inlaid.weights import Checkpoint

PUBLISHED_AREAS = {"image": (64, 16_384), "video": (4, 24_576)}  # In tokens.


class Qwen3Vl(MediaAdapter):
    repeats_frames = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._vision = vision = self.config.vision_config
        self._token_area = area = (vision.patch_size * vision.spatial_merge_size) ** 2
        shared = {
            "patch_size": vision.patch_size,
            "merge_size": vision.spatial_merge_size,
            "temporal_patch_size": vision.temporal_patch_size,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        image, video = (
            {**shared, "size": {"shortest_edge": least * area, "longest_edge": most * area}}
            | self.settings(kind)
            for kind, (least, most) in PUBLISHED_AREAS.items()
        )
        video["cap_pixels_per_frame"] = bool(video.get("cap_pixels_per_frame"))
        self.processor = hf.Qwen3VLProcessor(
            hf.Qwen2VLImageProcessorPil(**image),
            self.tokenizer,
            with_pillow(hf.Qwen3VLVideoProcessor)(**video),
        )

    def process(self, item: Media, keywords: dict[str, Any]) -> Inputs:
        inputs = super().process(item, keywords)
        steps, rows, columns = inputs[f"{item.modality}_grid_thw"][0].tolist()
        limit = area_limit(item, low_detail=256 * self._token_area)
        if not limit or rows * columns * self._vision.patch_size**2 <= limit:
            return inputs
        if isinstance(item, Video):  # Its limit is on all the frames together.
            limit *= steps * self._vision.temporal_patch_size
            keywords["cap_pixels_per_frame"] = False
        return super().process(
            item, keywords | {"size": {"shortest_edge": 1, "longest_edge": limit}}
        )

    def choose_frames(self, item: Video, metadata: Any) -> Sequence[int]:
        videos = copy.copy(self.processor.video_processor)
        videos.max_frames = item.max_frames or videos.max_frames
        if videos.num_frames and not item.fps:
            count = min(videos.num_frames, item.max_frames or videos.num_frames)
            return videos.sample_frames(metadata, count)
        return videos.sample_frames(metadata, fps=item.fps or videos.fps or 2)

    def values(self, modality: str, spans: Sequence[Span], inputs: Inputs) -> tuple[Tensor, Tensor]:
        depth, ours = self._vision.temporal_patch_size, []
        for span in spans:
            frames = list(map(torch.from_numpy, span.payload.patchify()))
            frames += frames[-1:] * (depth - len(frames))
            ours.append(torch.stack([f.unflatten(1, (3, -1)) for f in frames], dim=2).flatten(1))
        return torch.cat(ours), inputs["pixel_values" + "_videos" * (modality == "video")]
