"""Fits pictures and frames to the grid of tokens, and says which tokens are vision's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from inlaid.errors import InputError
from inlaid.media import Clip, Image, Media, Video, open_video
from inlaid.models.ernie.config import ErnieConfig
from inlaid.models.ernie.timestamps import Stamp
from inlaid.models.family import processor_settings
from inlaid.models.grid import Canvas, with_grid_positions
from inlaid.models.pixels import Pixels
from inlaid.models.sizing import GridSizing, nearest_frames
from inlaid.prompt import ROWS, Placeholder, Processor, Prompt, Span
from inlaid.prompt.template import template_source
from inlaid.weights import Checkpoint

OPTION_NAMES = (
    "size",
    "resample",
    "image_mean",
    "image_std",
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "draw_on_frames",
)
CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# The reference's "edges" are areas, in pixels.
AREAS = {
    "image": {"shortest_edge": 4 * 28**2, "longest_edge": 6177 * 28**2},
    "video": {"shortest_edge": 299 * 28**2, "longest_edge": 1196 * 28**2},
}


@dataclass(frozen=True)
class FrameSampling:
    """How many frames to take."""

    fps: float
    least: int
    most: int

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "FrameSampling":
        bounds = settings.get("min_frames", 16), settings.get("max_frames", 180)
        least, most = (settings.get("num_frames", bound) for bound in bounds)
        sampling = cls(float(settings.get("fps", 2)), int(least), int(most))
        if not (0 < sampling.fps < math.inf and sampling.least > 0 and sampling.most > 0):
            raise InputError("the processor options for fps and numbers of frames must be positive")
        return sampling

    def sample(self, clip: Clip, item: Video) -> list[int]:
        """Frame indices evenly spaced in time. At a steady rate, they are the reference's."""
        total = len(clip.times)
        count = max(clip.duration * (item.fps or self.fps), self.least)
        count = round(min(count, item.max_frames or self.most, total), 6)
        if count == total:
            return list(range(total))
        steady = np.floor(np.arange(math.ceil(count)) * (total / count) + 1e-6)
        return sorted(set(nearest_frames(clip, steady)))


class CanvasProcessor(Processor):
    def __init__(
        self, checkpoint: Checkpoint, config: ErnieConfig, options: Mapping[str, Any]
    ) -> None:
        self.placeholders = _placeholders(checkpoint, config)
        self._vision, self._marker_ids = config.vision, config.marker_ids
        image, video = (_settings(checkpoint, kind, options) for kind in AREAS)
        merge, patch = config.vision.merge, config.vision.patch_size
        self._image, self._video = (GridSizing.read(s, merge * patch) for s in (image, video))
        self._sampling = FrameSampling.read(video)
        draws = video.get("draw_on_frames", True)
        self._stamp = Stamp(checkpoint, video.get("font")) if draws else None
        self.most_tokens = int(max(self._image.most, self._video.most)) // (merge * patch) ** 2

    def expand(self, item: Media) -> Iterator[str | Span]:
        """Yields spans only: the chat template writes the markers around an item."""
        if isinstance(item, Video):
            yield from self._expand_video(item)
        else:
            assert isinstance(item, Image)
            yield self._canvas([self._image.load(item)]).span("image")

    def annotate(self, prompt: Prompt) -> Prompt:
        is_vision = np.isin(prompt.token_ids, self._marker_ids)
        for span in prompt.spans:
            is_vision[span.start : span.end] = span.modality != ROWS
        return replace(with_grid_positions(prompt), modalities=is_vision.astype(np.int64))

    def _expand_video(self, item: Video) -> Iterator[Span]:
        with open_video(item) as clip:
            indices, together = self._sampling.sample(clip, item), self._vision.frames
            frames = self._frames(clip, indices, item.max_pixels)
            for step in range(math.ceil(len(indices) / together)):
                # A last frame that is left over is paired with itself, as a still is.
                yield self._canvas(list(islice(frames, together)), step).span("video")

    def _frames(self, clip: Clip, indices: list[int], max_pixels: int | None) -> Iterator[Pixels]:
        size = None  # Every frame is resized to fit as the first does.
        for frame in clip.frames(indices):
            size = size or self._video.fit(frame.image.size, max_pixels)
            yield self._video.pixels(self._stamp(frame) if self._stamp else frame.image, size)

    def _canvas(self, frames: list[Pixels], step: int = 0) -> Canvas:
        return Canvas(frames, self._vision.patch_size, self._vision.merge, step)


def _placeholders(checkpoint: Checkpoint, config: ErnieConfig) -> dict[str, Placeholder]:
    """The placeholders that the template writes: Baidu's plain texts, or transformers' tokens."""
    source = template_source(checkpoint)
    is_baidus = "@placeholder|>" in source if source else "im_patch_id" in checkpoint.config
    ids = {"image": config.image_token_id, "video": config.video_token_id}
    return {
        kind: Placeholder(
            f"<|{kind}@placeholder|>" if is_baidus else f"<|{kind.upper()}_PLACEHOLDER|>", token_id
        )
        for kind, token_id in ids.items()
    }


def _settings(checkpoint: Checkpoint, kind: str, options: Mapping[str, Any]) -> dict[str, Any]:
    stored = processor_settings(checkpoint, kind)
    # Baidu's file states a height and width that its processor ignores, so only areas count.
    # Video without settings of its own gets the picture's, whose areas would be too large.
    is_own = kind == "image" or stored != processor_settings(checkpoint, "image")
    if not (is_own and isinstance(size := stored.get("size"), Mapping) and "longest_edge" in size):
        stored.pop("size", None)
    given = {name: value for name, value in {**stored, **options}.items() if value is not None}
    return {**CLIP_COLOURS, "size": AREAS[kind], **given}
