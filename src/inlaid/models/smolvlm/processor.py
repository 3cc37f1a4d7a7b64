"""Cuts pictures into tiles and picks frames from videos, as the reference processor does."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
from PIL import Image as Pillow

from inlaid.errors import InputError
from inlaid.media import Clip, Image, Media, Video, load_image, open_video
from inlaid.models.family import processor_settings
from inlaid.models.pixels import Normalization, Pixels, resized
from inlaid.models.sizing import nearest_frames
from inlaid.models.smolvlm.tower import TowerConfig
from inlaid.prompt import Placeholder, Processor, Span
from inlaid.weights import Checkpoint

OPTION_NAMES = (
    "do_image_splitting",
    "do_resize",
    "size",
    "max_image_size",
    "resample",
    "image_mean",
    "image_std",
    "fps",
    "num_frames",
)
MAX_EDGE = 4096
FENCE = "<fake_token_around_image>"
WHOLE = "<global-img>"


@dataclass(frozen=True)
class Sizing:
    longest_edge: int | None  # What a picture is first scaled to, up or down.
    tile: int
    resample: Pillow.Resampling
    normalization: Normalization

    @classmethod
    def read(cls, settings: Mapping[str, Any], tower: TowerConfig) -> "Sizing":
        tile = _edge(settings, "max_image_size", tower.trunk.image_size)
        if (tile // tower.trunk.patch_size) % tower.merge or tile < tower.trunk.patch_size:
            raise ValueError(f"max_image_size {tile} does not hold a whole number of tokens")
        edge = _edge(settings, "size", 4 * tile) if _switch(settings, "do_resize") else None
        resample = Pillow.Resampling(settings.get("resample", Pillow.Resampling.LANCZOS))
        return cls(edge, tile, resample, Normalization.read(settings))


class TileProcessor(Processor):
    def __init__(
        self, checkpoint: Checkpoint, tower: TowerConfig, options: Mapping[str, Any]
    ) -> None:
        token_id = checkpoint.config.get("image_token_id", 128_257)
        self.placeholders = {
            "image": Placeholder("<image>", token_id),
            "video": Placeholder("<video>", token_id),
        }
        self._tower = tower
        image = processor_settings(checkpoint, "image") | dict(options)
        video = processor_settings(checkpoint, "video") | dict(options)
        self._image, self._video = Sizing.read(image, tower), Sizing.read(video, tower)
        self._split = _switch(image, "do_image_splitting")
        sampling = video.get("video_sampling", {})
        self._fps = float(video.get("fps") or sampling.get("fps", 1))
        self._max_frames = int(video.get("num_frames") or sampling.get("max_frames", 64))
        if not (0 < self._fps < math.inf and self._max_frames > 0):
            raise InputError("the processor options fps and num_frames must be positive")

    def expand(self, item: Media) -> Iterator[str | Span]:
        if isinstance(item, Video):
            return self._expand_video(item)
        assert isinstance(item, Image)
        return self._expand_image(item)

    def _expand_image(self, item: Image) -> Iterator[str | Span]:
        sizing, picture = self._image, load_image(item)
        tile, split = sizing.tile, self._split and item.detail != "low"
        size = _scaled(picture.size, sizing.longest_edge)
        while split and item.max_pixels and max(size) > tile:
            if math.prod(_grid(size, tile)) * tile**2 <= item.max_pixels:
                break
            size = _scaled(picture.size, (max(_grid(size, tile)) - 1) * tile)
        picture = resized(picture, size, sizing.resample)

        if split and max(size) > tile:
            columns, rows = _grid(size, tile)
            picture = resized(picture, (columns * tile, rows * tile), sizing.resample)
            for row in range(rows):
                for column in range(columns):
                    left, top = column * tile, row * tile
                    yield f"{FENCE}<row_{row + 1}_col_{column + 1}>"
                    yield self._span(
                        "image", picture.crop((left, top, left + tile, top + tile)), sizing
                    )
                yield "\n"
            yield "\n"
        yield from self._whole("image", picture, sizing)

    def _expand_video(self, item: Video) -> Iterator[str | Span]:
        sizing = self._video
        with open_video(item) as clip:
            indices = sample_frames(
                clip, item.fps or self._fps, item.max_frames or self._max_frames
            )
            duration = timedelta(seconds=int(clip.duration))
            yield (
                f"You are provided the following series of {in_words(len(indices))} frames "
                f"from a {duration} [H:MM:SS] video.\n"
            )
            for frame in clip.frames(indices):
                minutes, seconds = divmod(int(frame.time), 60)
                size = _scaled(frame.image.size, sizing.longest_edge)
                yield f"\nFrame from {minutes:02d}:{seconds:02d}:"
                yield from self._whole("video", resized(frame.image, size, sizing.resample), sizing)
        yield "\n\n"

    def _whole(self, modality: str, picture: Pillow.Image, sizing: Sizing) -> Iterator[str | Span]:
        yield FENCE + WHOLE
        yield self._span(modality, resized(picture, (sizing.tile,) * 2, sizing.resample), sizing)
        yield FENCE

    def _span(self, modality: str, tile: Pillow.Image, sizing: Sizing) -> Span:
        pixels = Pixels(np.array(tile), sizing.normalization)
        side = sizing.tile // self._tower.trunk.patch_size // self._tower.merge
        return Span(modality, pixels.digest(), side**2, pixels)


def sample_frames(clip: Clip, fps: float, max_frames: int) -> list[int]:
    """Frame indices evenly spaced in time. At a steady rate, they are the reference's."""
    total = len(clip.times)
    count = max(1, round(min(fps * clip.duration, max_frames, total)))
    first, last = 0, total - 1
    if clip.duration - 2 > max_frames * fps:  # A long video loses its first and last second.
        inner = int(clip.rate), min(int(total - clip.rate), last)
        first, last = inner if inner[0] < inner[1] else (first, last)
    return sorted(set(nearest_frames(clip, np.linspace(first, last, count, dtype=int))))


def _scaled(size: tuple[int, int], edge: int | None) -> tuple[int, int]:
    """`size` with its longer side at `edge`, and the shorter rounded up to an even length."""
    if edge is None and max(size) <= MAX_EDGE:
        return size
    edge, aspect = min(edge or MAX_EDGE, MAX_EDGE), size[0] / size[1]
    short = int(edge / aspect if aspect >= 1 else edge * aspect)
    short = max(1, short + short % 2)
    return (edge, short) if aspect >= 1 else (short, edge)


def _grid(size: tuple[int, int], tile: int) -> tuple[int, int]:
    """Columns and rows: the longer side is rounded up to whole tiles, and then the shorter."""
    long, aspect = math.ceil(max(size) / tile), size[0] / size[1]
    short = math.ceil(int(long * tile / aspect if aspect >= 1 else long * tile * aspect) / tile)
    return (long, max(short, 1)) if aspect >= 1 else (max(short, 1), long)


def _edge(settings: Mapping[str, Any], name: str, default: int) -> int:
    size = settings.get(name, {"longest_edge": default})
    edge = size.get("longest_edge") if isinstance(size, Mapping) else None
    if not isinstance(edge, int) or edge < 1:
        raise ValueError(f"{name} must be like {{'longest_edge': {default}}}, not {size!r}")
    return edge


def _switch(settings: Mapping[str, Any], name: str) -> bool:
    if isinstance(value := settings.get(name, True), str):  # "false" would count as true.
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


_SMALL = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def in_words(number: int) -> str:
    if number < 20:
        return _SMALL[number]
    if number < 100:
        return _TENS[number // 10 - 2] + (f"-{_SMALL[number % 10]}" if number % 10 else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    head, rest = f"{in_words(number // unit)} {name}", number % unit
    return f"{head}{' and' if rest < 100 else ','} {in_words(rest)}" if rest else head
