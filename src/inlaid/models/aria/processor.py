"""Fits a picture, or each tile of it, on a square canvas, as the reference processor does."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image as Pillow

from inlaid.errors import InputError
from inlaid.media import Image, Media, load_image
from inlaid.models.aria.tower import Crop, TowerConfig
from inlaid.models.family import processor_settings
from inlaid.models.pixels import Normalization, Pixels, resized
from inlaid.prompt import Placeholder, Processor, Span, digest_of
from inlaid.weights import Checkpoint

OPTION_NAMES = (
    "max_image_size",
    "min_image_size",
    "split_image",
    "split_resolutions",
    "resample",
    "image_mean",
    "image_std",
)
SMALL, LARGE = 490, 980  # The reference's canvases.
# Heights and widths, of two to eight small canvases. Of two that fit equally well, the first wins.
RESOLUTIONS = [
    (rows * SMALL, columns * SMALL)
    for rows in range(1, 9)
    for columns in range(1, 9)
    if 2 <= rows * columns <= 8
]

Size = tuple[int, int]  # Width and height.


class CropProcessor(Processor):
    def __init__(
        self, checkpoint: Checkpoint, tower: TowerConfig, options: Mapping[str, Any]
    ) -> None:
        token_id = checkpoint.config.get("image_token_index", 9)
        self.placeholders = {"image": Placeholder("<|img|>", token_id)}
        self._patch, self._queries = tower.trunk.patch_size, tower.queries
        self._canvases = _canvases(tower)
        settings = processor_settings(checkpoint, "image") | dict(options)
        usual = LARGE if LARGE in self._canvases else max(self._canvases, default=LARGE)
        self._canvas = _length("max_image_size", settings.get("max_image_size", usual))
        self._shortest = _length("min_image_size", settings.get("min_image_size", 336))
        self._resolutions = _resolutions(settings)
        self._resample = Pillow.Resampling(settings.get("resample", Pillow.Resampling.BICUBIC))
        self._normalization = Normalization.read(settings)
        # A caller's bad size is refused now. A checkpoint's waits for a picture, so text works.
        if "max_image_size" in options:
            self._queries_for(self._canvas)

    def expand(self, item: Media) -> Iterator[Span]:
        assert isinstance(item, Image)
        picture = load_image(item)
        budget = 0 if item.detail == "low" else item.max_pixels or math.inf
        if allowed := [size for size in self._resolutions if math.prod(size) <= budget]:
            for tile in self._tiles(picture, _best_resolution(picture.size, allowed)):
                yield self._span(tile, self._canvas)
            return
        # Unsplit, it gets the largest canvas on which it stays within the budget.
        canvases = [side for side in self._canvases if side < self._canvas] + [self._canvas]
        within = [s for s in canvases if math.prod(self._fitted(picture.size, s)) <= budget]
        yield self._span(picture, max(within, default=canvases[0]))

    def _tiles(self, picture: Pillow.Image, resolution: Size) -> Iterator[Pillow.Image]:
        """Centres the picture on black at `resolution`, and cuts tiles. Edge tiles may be small."""
        (width, height), side = resolution, self._canvas
        across, down = width / picture.width, height / picture.height
        if across < down:
            size = width, min(math.ceil(picture.height * across), height)
        else:
            size = min(math.ceil(picture.width * down), width), height
        whole = Pillow.new("RGB", resolution)
        corner = (width - size[0]) // 2, (height - size[1]) // 2
        whole.paste(resized(picture, size, self._resample), corner)
        for top in range(0, height, side):
            for left in range(0, width, side):
                yield whole.crop((left, top, min(left + side, width), min(top + side, height)))

    def _span(self, picture: Pillow.Image, canvas: int) -> Span:
        queries, patch = self._queries_for(canvas), self._patch
        size = self._fitted(picture.size, canvas)
        width, height = (min(math.ceil(side / patch), canvas // patch) * patch for side in size)
        # Pillow fills what lies outside the picture with black, as the canvas is.
        values = np.array(resized(picture, size, self._resample).crop((0, 0, width, height)))
        crop = Crop(Pixels(values, self._normalization), queries)
        return Span("image", digest_of(values, self._normalization, queries), queries, crop)

    def _fitted(self, size: Size, canvas: int) -> Size:
        """The size whose long side fills the canvas. The short side is at least the minimum."""
        short = max(int(min(size) * (canvas / max(size))), min(self._shortest, canvas))
        return (canvas, short) if size[0] >= size[1] else (short, canvas)

    def _queries_for(self, canvas: int) -> int:
        if (patches := (canvas // self._patch) ** 2) not in self._queries:
            sizes = ", ".join(map(str, self._canvases)) or "none"
            raise InputError(
                f"max_image_size {canvas} makes {patches} patches, which this model's projector "
                f"has no queries for; its sizes are: {sizes}"
            )
        return self._queries[patches]


def _canvases(tower: TowerConfig) -> list[int]:
    """The sides that the projector has queries for, from the smallest."""
    patch = tower.trunk.patch_size
    published = {side // patch: side for side in (SMALL, LARGE)}
    sides = [math.isqrt(count) for count in sorted(tower.queries)]
    return [published.get(side, side * patch) for side in sides if side**2 in tower.queries]


def _best_resolution(size: Size, resolutions: Sequence[Size]) -> Size:
    """The resolution that keeps most of the picture's pixels, and in a tie the smallest."""

    def merit(resolution: Size) -> tuple[int, int]:
        scale = min(resolution[0] / size[0], resolution[1] / size[1])
        kept = min(int(size[0] * scale) * int(size[1] * scale), math.prod(size))
        return kept, -math.prod(resolution)

    return max(resolutions, key=merit)


def _resolutions(settings: Mapping[str, Any]) -> list[Size]:
    """The resolutions at which a picture may be split: none unless `split_image`."""
    if not isinstance(split := settings.get("split_image") or False, bool):
        raise ValueError(f"split_image must be true or false, not {split!r}")
    pairs = settings.get("split_resolutions") or RESOLUTIONS
    if not isinstance(pairs, Sequence) or any(np.shape(pair) != (2,) for pair in pairs):
        raise ValueError(f"split_resolutions must be like [[490, 980]], not {pairs!r}")
    name = "each side in split_resolutions"
    return [(_length(name, width), _length(name, height)) for height, width in pairs if split]


def _length(name: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}")
    return value
