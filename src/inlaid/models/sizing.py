"""Chooses a picture's size on a grid of tokens ("smart resize"), and a video's frames."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image as Pillow

from inlaid.media import Clip, Image, load_image
from inlaid.models.pixels import Normalization, Pixels, resized

Size = tuple[int, int]  # Width and height.
EDGES = ("shortest_edge", "longest_edge")  # The keys of the setting `size`. Both hold areas.
LOW_DETAIL_TOKENS = 256


@dataclass(frozen=True)
class GridSizing:
    unit: int  # The side of a token, in pixels.
    least: float  # The area in pixels, of a picture or of all the frames that are fitted together.
    most: float
    resample: Pillow.Resampling
    normalization: Normalization
    # Where growing to `least` would pass a caller's limit: grow up to that limit, or not at all.
    grows_to_limit: bool = True

    @classmethod
    def read(cls, settings: Mapping[str, Any], unit: int, grows_to_limit: bool = True) -> Self:
        least, most = read_areas(settings["size"], (0, 0))
        if not 0 < least <= most:
            raise bad_size(settings["size"])
        resample = Pillow.Resampling(settings.get("resample", Pillow.Resampling.BICUBIC))
        return cls(unit, least, most, resample, Normalization.read(settings), grows_to_limit)

    @property
    def largest_area(self) -> float:
        """In tokens. Growing to `least` rounds up, which can double a narrow picture's area."""
        return max(self.most, 2 * self.least) / self.unit**2

    def fit(self, size: Size, limit: float | None, frames: int = 1) -> Size:
        """`limit` is the caller's bound on each frame's area. Unlike `most`, it is never passed."""
        if limit and self.grows_to_limit:
            limit = min(limit, self.most)
            grown = fit_to_grid(size, self.unit, min(self.least, limit), limit, frames)
            return fit_to_grid(grown, self.unit, 0, limit)
        fitted = fit_to_grid(size, self.unit, self.least, self.most, frames)
        if limit and math.prod(fitted) > limit:
            return fit_to_grid(size, self.unit, 0, limit)
        return fitted

    def pixels(self, picture: Pillow.Image, size: Size) -> Pixels:
        return Pixels(np.array(resized(picture, size, self.resample)), self.normalization)

    def load(self, item: Image) -> Pixels:
        """Decodes and resizes a picture, within its `max_pixels` and `detail`."""
        picture, limit = load_image(item), item.max_pixels
        if item.detail == "low":
            low = LOW_DETAIL_TOKENS * self.unit**2
            limit = min(limit or low, low)
        return self.pixels(picture, self.fit(picture.size, limit))


def fit_to_grid(size: Size, unit: int, least: float, most: float, frames: int = 1) -> Size:
    """The nearest size in whole units, scaled if the area of `frames` of it is not within `least`
    and `most`. Growing rounds up, as in the references, and so can pass `most`."""
    units = [round(side / unit) for side in size]
    area, rounded = frames * math.prod(size), frames * math.prod(units) * unit**2
    if rounded > most:
        units = [math.floor(side / math.sqrt(area / most) / unit) for side in size]
    elif rounded < least:
        units = [math.ceil(side * math.sqrt(least / area) / unit) for side in size]
    # A sliver's short side cannot shrink below one unit, so its long side must.
    longest = most // (frames * unit**2)
    width, height = (max(1, int(min(count, longest))) * unit for count in units)
    return width, height


def nearest_frames(clip: Clip, places: ArrayLike) -> list[int]:
    """For each frame number at a steady frame rate, the real frame that is nearest in time."""
    midpoints = (clip.times[:-1] + clip.times[1:]) / 2
    return [int(index) for index in np.searchsorted(midpoints, np.divide(places, clip.rate))]


def read_areas(size: object, defaults: tuple[float, float]) -> tuple[float, float]:
    """The least and the most area that the setting `size` states."""
    if not isinstance(size, Mapping):
        raise bad_size(size)
    return positive(size, EDGES[0], defaults[0]), positive(size, EDGES[1], defaults[1])


def positive(settings: Mapping[str, Any], name: str, default: float) -> float:
    if (value := settings.get(name)) is None:
        return default
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return value


def bad_size(size: object) -> ValueError:
    example = dict(zip(EDGES, (65_536, 1_048_576), strict=True))
    return ValueError(f"size must be areas in pixels, like {example}, not {size!r}")
