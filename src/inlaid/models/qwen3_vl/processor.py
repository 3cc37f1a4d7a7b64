"""Fits pictures to the grid, and picks and pairs a video's frames, as the reference does."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from inlaid.media import Clip, Image, Media, Video, open_video
from inlaid.models.family import processor_settings
from inlaid.models.grid import Canvas, with_grid_positions
from inlaid.models.pixels import Pixels
from inlaid.models.qwen3_vl.tower import TowerConfig
from inlaid.models.sizing import (
    EDGES,
    GridSizing,
    Size,
    bad_size,
    nearest_frames,
    positive,
    read_areas,
)
from inlaid.prompt import Placeholder, Processor, Prompt, Span
from inlaid.weights import Checkpoint

OPTION_NAMES = (
    "size",
    "min_pixels",
    "max_pixels",
    "resample",
    "image_mean",
    "image_std",
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "cap_pixels_per_frame",
    "max_video_tokens",
)
START, END = "<|vision_start|>", "<|vision_end|>"
# Areas in tokens. For a checkpoint that names no limits, the published ones.
DEFAULT_AREAS = {"image": (64, 16_384), "video": (4, 24_576)}


def read_sizing(
    kind: str, stored: Mapping[str, Any], options: Mapping[str, Any], unit: int
) -> GridSizing:
    """Options overrule stored settings. Within each, `min_pixels` and `max_pixels` beat `size`."""
    least, most = (float(tokens * unit**2) for tokens in DEFAULT_AREAS[kind])
    for given in (stored, options):
        least, most = read_areas(size := given.get("size") or {}, (least, most))
        if given is options and size.keys() - EDGES:
            raise bad_size(size)
        if kind == "image":
            least, most = positive(given, "min_pixels", least), positive(given, "max_pixels", most)
    size = {"shortest_edge": min(least, most), "longest_edge": most}
    return GridSizing.read({**stored, **options, "size": size}, unit, grows_to_limit=False)


class CanvasProcessor(Processor):
    def __init__(
        self,
        checkpoint: Checkpoint,
        tower: TowerConfig,
        options: Mapping[str, Any],
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """`overrides` replace stored settings, by modality; `options` replace both."""
        config = checkpoint.config
        stored = {
            kind: {**processor_settings(checkpoint, kind), **(overrides or {}).get(kind, {})}
            for kind in ("image", "video")
        }
        self.placeholders = {
            "image": Placeholder("<|image_pad|>", config.get("image_token_id", 151_655)),
            "video": Placeholder(
                "<|video_pad|>", config.get("video_token_id", 151_656), wrapper=(START, END)
            ),
        }
        self._tower = tower
        unit = tower.patch_size * tower.merge
        self._image, self._video = (
            read_sizing(kind, stored[kind], options, unit) for kind in ("image", "video")
        )
        self.longest_span = math.ceil(
            max(self._image.largest_area, self._video.largest_area / tower.patch_frames)
        )

        video = stored["video"] | dict(options)
        self._fps = positive(video, "fps", 2)
        self._num_frames = int(positive(video, "num_frames", 0))
        self._min_frames = int(positive(video, "min_frames", 4))
        self._max_frames = int(positive(video, "max_frames", 768))
        frame_area = positive(video, "max_video_tokens", 768) * unit**2
        self._frame_area = frame_area if video.get("cap_pixels_per_frame") else None

    def expand(self, item: Media) -> Iterator[str | Span]:
        if isinstance(item, Video):
            yield from self._expand_video(item)
        else:
            assert isinstance(item, Image)
            yield self._span("image", [self._image.load(item)])

    def annotate(self, prompt: Prompt) -> Prompt:
        return with_grid_positions(prompt)

    def _expand_video(self, item: Video) -> Iterator[str | Span]:
        """Each group of frames is a picture of its own. Only the text before it tells its time."""
        with open_video(item) as clip:
            indices = self._sample(clip, item)
            frames, size, first = clip.frames(indices), None, 0
            while group := list(islice(frames, self._tower.patch_frames)):
                size = size or self._frame_size(group[0].image.size, len(indices), item)
                before, after = self._around(first, [frame.time for frame in group])
                yield before
                yield self._span("video", [self._video.pixels(f.image, size) for f in group])
                yield after
                first += len(group)

    def _around(self, first: int, times: Sequence[float]) -> tuple[str, str]:
        """The texts before and after a group of frames. `first` counts the frames before it."""
        return f"<{(times[0] + times[-1]) / 2:.1f} seconds>{START}", END

    def _sample(self, clip: Clip, item: Video) -> list[int]:
        total, count = len(clip.times), self._num_frames
        if item.fps or not count:
            # Frames at just the rate that is asked for must not lose one to rounding.
            wanted = clip.duration * (item.fps or self._fps) + 1e-6
            count = int(min(max(wanted, self._min_frames), item.max_frames or self._max_frames))
            count = min(count, total)
        count = self._count(max(1, min(count, item.max_frames or count)))
        return nearest_frames(clip, np.linspace(0, total - 1, count).round())

    def _count(self, wanted: int) -> int:
        """How many frames are taken. A subclass may round the number."""
        return wanted

    def _frame_size(self, size: Size, count: int, item: Video) -> Size:
        sizing, depth = self._video, self._tower.patch_frames
        if min(size) < sizing.unit:
            scale = sizing.unit / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        if self._frame_area:
            share = max(min(self._frame_area, sizing.most // count), int(1.05 * sizing.least))
            sizing = replace(sizing, most=share * count)
        return sizing.fit(size, item.max_pixels, frames=count + -count % depth)

    def _span(self, modality: str, frames: Sequence[Pixels]) -> Span:
        return Canvas(frames, self._tower.patch_size, self._tower.merge).span(modality)
