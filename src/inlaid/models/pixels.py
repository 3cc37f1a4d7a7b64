"""Pictures on their way to an encoder. They stay bytes, a quarter of the size, until it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow

from inlaid import cancellation
from inlaid.prompt import digest_of

_BAND_PIXELS = 1 << 24


def resized(
    picture: Pillow.Image, size: tuple[int, int], resample: Pillow.Resampling
) -> Pillow.Image:
    """As `picture.resize`, but a very large picture goes in bands, so that it can be cancelled.

    Pillow resizes one axis and then the other, and begins with the height only in a tall picture.
    """
    cancellation.check()
    width, height = picture.size
    if width * height <= 2 * _BAND_PIXELS:
        return picture.resize(size, resample)
    is_tall = height - size[1] > 2 * (width - size[0])
    halfway = Pillow.new(picture.mode, (width, size[1]) if is_tall else (size[0], height))
    across, down = (_BAND_PIXELS // height, height) if is_tall else (width, _BAND_PIXELS // width)
    for left, top in product(range(0, width, across), range(0, height, down)):
        band = picture.crop((left, top, min(left + across, width), min(top + down, height)))
        band_size = (band.width, size[1]) if is_tall else (size[0], band.height)
        halfway.paste(band.resize(band_size, resample), (left, top))
        cancellation.check()
    return halfway.resize(size, resample)


@dataclass(frozen=True)
class Normalization:
    """value = (byte - mean) / std, by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "Normalization":
        unit = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        mean, std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
        if not settings.get("do_normalize", True):
            mean, std = 0, 1
        if not np.all(std):
            raise ValueError("image_std cannot be 0")
        return cls(*(tuple((np.broadcast_to(v, 3) / unit).tolist()) for v in (mean, std)))


@dataclass(frozen=True, eq=False)
class Pixels:
    values: NDArray[np.uint8]  # [height, width, 3]
    normalization: Normalization

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def digest(self) -> bytes:
        return digest_of(self.values, self.normalization)

    def patchify(self, size: int) -> NDArray[np.float32]:
        """`[rows, columns, 3 * size * size]`, each patch ordered as a convolution's weights are."""
        rows, columns = (side // size for side in self.values.shape[:2])
        covered = self.values[: rows * size, : columns * size]
        squares = covered.reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3)
        patches = squares.astype(np.float32, order="C").reshape(rows, columns, 3, -1)
        patches -= np.array(self.normalization.mean, np.float32)[:, None]
        patches /= np.array(self.normalization.std, np.float32)[:, None]
        return patches.reshape(rows, columns, -1)
