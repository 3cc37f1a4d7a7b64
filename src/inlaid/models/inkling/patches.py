"""A picture as square patches, one token each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from numbers import Integral, Real

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow

from inlaid.errors import InputError
from inlaid.media import Image, load_image
from inlaid.models.pixels import resized

MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
STD = np.array([0.26862954, 0.2613026, 0.2757771], np.float32)
PADDING = -1  # The pixel value outside the picture, where black is 0 and white 255.
MAX_RESCALED_PIXELS = 300_000_000


@dataclass(frozen=True)
class Patching:
    patch_size: int = 40
    rescale_image_frac: float | None = 2.0
    rescale_image_max_upscaled_long_edge: int | None = 2048

    def __post_init__(self) -> None:
        factor, cap = self.rescale_image_frac, self.rescale_image_max_upscaled_long_edge
        if not isinstance(self.patch_size, Integral) or self.patch_size < 1:
            raise InputError(f"patch_size must be a positive integer, not {self.patch_size!r}")
        if factor is not None and not (isinstance(factor, Real) and 0 < factor < math.inf):
            raise InputError(f"rescale_image_frac must be finite and above 0, not {factor!r}")
        if cap is not None and not (isinstance(cap, Real) and cap > 0):
            raise InputError(f"rescale_image_max_upscaled_long_edge must be above 0, not {cap!r}")
        if cap is not None and factor is not None and factor <= 1:
            raise InputError(
                "rescale_image_max_upscaled_long_edge caps enlarging, so it needs a "
                "rescale_image_frac above 1; set it to None to shrink"
            )

    def rescaled(self, picture: Pillow.Image, max_pixels: int | None = None) -> Pillow.Image:
        longest = max(picture.size)
        target = longest * (self.rescale_image_frac or 1)
        if cap := self.rescale_image_max_upscaled_long_edge:
            target = min(target, max(cap, longest))
        ratio = target / longest
        if max_pixels:
            ratio = min(ratio, math.sqrt(max_pixels / math.prod(picture.size)))
        if math.prod(side * ratio for side in picture.size) > MAX_RESCALED_PIXELS:
            raise InputError(
                f"rescale_image_frac makes this picture over {MAX_RESCALED_PIXELS:,} pixels"
            )
        width, height = (max(1, math.floor(side * ratio + 0.5)) for side in picture.size)
        return resized(picture, (width, height), Pillow.Resampling.LANCZOS)

    def bands(self, picture: Pillow.Image, patches: int) -> Iterator[NDArray[np.int16]]:
        """`[n, size, size, 3]` bytes in reading order, about `patches` at a time: whole rows, or
        parts of a row that is longer than that."""
        size = self.patch_size
        columns = picture.width // size + 1  # A width that divides gains a column of padding.
        height, width = max(1, patches // columns) * size, min(columns, patches) * size
        for top, left in product(range(0, picture.height, height), range(0, columns * size, width)):
            right, bottom = min(left + width, picture.width), min(top + height, picture.height)
            band = np.asarray(picture.crop((left, top, right, bottom)), np.int16)
            across = min(width, columns * size - left)
            padding = (0, -len(band) % size), (0, across - band.shape[1]), (0, 0)
            padded = np.pad(band, padding, constant_values=PADDING)
            squares = padded.reshape(-1, size, across // size, size, 3).swapaxes(1, 2)
            yield squares.reshape(-1, size, size, 3)


def normalized(patches: NDArray[np.int16]) -> NDArray[np.float32]:
    return np.divide(patches.astype(np.float32) / 255 - MEAN, STD, dtype=np.float32)


def patchify(
    image: Pillow.Image | NDArray[np.uint8],
    *,
    patch_size: int = 40,
    rescale_image_frac: float | None = 2.0,
    rescale_image_max_upscaled_long_edge: int | None = 2048,
) -> NDArray[np.float32]:
    """`[n, 2, patch_size, patch_size, 3]`: normalised patches, row by row, each twice in time.

    The values are rounded to bf16, as the model's authors round them.
    """
    patching = Patching(patch_size, rescale_image_frac, rescale_image_max_upscaled_long_edge)
    bands = patching.bands(patching.rescaled(load_image(Image(image))), patches=4096)
    values = normalized(np.concatenate(list(bands))).astype(ml_dtypes.bfloat16)
    return values.astype(np.float32)[:, None].repeat(2, axis=1)
