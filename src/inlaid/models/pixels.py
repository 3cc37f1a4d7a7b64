"""Pictures on their way to an encoder. They stay bytes, a quarter of the size, until it runs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow

from inlaid import cancellation
from inlaid.media import spreading
from inlaid.prompt import digest_of

_LEAST_BAND_PIXELS = 1 << 16  # Fewer are not worth a thread's start.
_BAND_PIXELS = 1 << 24  # In all bands under way, which bounds their memory and the time to cancel.


def resized(
    picture: Pillow.Image, size: tuple[int, int], resample: Pillow.Resampling
) -> Pillow.Image:
    """As `picture.resize` of an RGB picture, but in bands, which threads share. A picture of the
    right size is returned itself.

    Pillow resizes one axis and then the other. It begins with the height only in a tall picture,
    and its releases differ on which those are, so it gets them whole unless they are very large.
    """
    cancellation.check()
    width, height = picture.size
    is_tall = height - size[1] > max(0, 2 * (width - size[0]))
    if (is_tall or height > 100 * width) and width * height <= 2 * _BAND_PIXELS:
        return picture.resize(size, resample)
    halfway = (width, size[1]) if is_tall else (size[0], height)
    return _stretched(_stretched(picture, halfway, resample), size, resample)


def _stretched(
    picture: Pillow.Image, size: tuple[int, int], resample: Pillow.Resampling
) -> Pillow.Image:
    """Resizes along one axis, in bands of whole rows or whole columns."""
    if size == picture.size:
        return picture
    (width, height), by_rows = picture.size, size[1] == picture.height
    lines, pixels = height if by_rows else width, max(width * height, size[0] * size[1])
    shares = min(spreading.threads(), math.ceil(pixels / _LEAST_BAND_PIXELS))
    count = min(lines, shares * math.ceil(pixels / _BAND_PIXELS))
    if count == 1:
        return picture.resize(size, resample)
    out = Pillow.new(picture.mode, size, None)

    def stretch(band: tuple[int, int]) -> None:
        first, end = band
        box = (0, first, width, end) if by_rows else (first, 0, end, height)
        own = (size[0], end - first) if by_rows else (end - first, size[1])
        out.paste(picture.crop(box).resize(own, resample), box[:2])

    spreading.for_each(stretch, list(pairwise(lines * i // count for i in range(count + 1))))
    return out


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


def digest_of_frames(frames: Iterable[Pixels], *options: object) -> bytes:
    digests = np.frombuffer(b"".join(frame.digest() for frame in frames), np.uint8)
    return digest_of(digests, *options)
