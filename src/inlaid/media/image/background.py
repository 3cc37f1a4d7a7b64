"""Chooses the background for transparent parts: white, unless content would be lost on white.

Content is lost when it has nearly the background's colour and is not part of a body that shows. So
white lettering is lost on white, but the paper around black text is not.
"""

from collections.abc import Sequence

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ImageFilter import BoxBlur

WHITE = 255
_CANDIDATES = (WHITE, 0, 128, 64, 192)  # greys, in order of preference
_FAINT = 56  # a colour shows if some channel is at least this far from the background
_NEGLIGIBLE = 0.003  # of the content: specks that a careless cut-out left
_SAMPLE_PIXELS = 256 * 256
_STROKE = 1 / 32  # of the content's shorter side: half the width of what is too thin to be a body
_RIM = 2  # in samples: a fringe this close to what shows belongs to it
_SWEEPS = 3

Sample = NDArray[np.uint8]  # [4, height, width]
_Mask = NDArray[np.bool_]


def flattened(image: PIL.Image.Image, background: int | None = None) -> PIL.Image.Image:
    """Blend an RGBA image onto a grey level, by default the one that suits it. RGB is unchanged."""
    if image.mode == "RGB":
        return image
    level = background_for([sample(image)]) if background is None else background
    result = PIL.Image.new("RGB", image.size, (level,) * 3)
    result.paste(image, mask=image)
    return result


def sample(image: PIL.Image.Image) -> Sample:
    """Evenly spaced pixels of an RGBA image, from the part that is not clear."""
    left, top, right, bottom = box = image.getbbox() or (0, 0, 1, 1)
    scale = min(1, (_SAMPLE_PIXELS / ((right - left) * (bottom - top))) ** 0.5)
    size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))
    pixels = np.asarray(image.resize(size, PIL.Image.Resampling.NEAREST, box))
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def background_for(samples: Sequence[Sample]) -> int:
    """The first grey level on which no sample loses anything, or else the one that loses least."""
    losses = {}
    for level in _CANDIDATES:
        losses[level] = max((_lost_share(pixels, level) for pixels in samples), default=0)
        if losses[level] <= _NEGLIGIBLE:
            return level
    return min(losses, key=losses.__getitem__)


def _lost_share(pixels: Sample, level: int) -> float:
    """The share of a sample's content that cannot be seen on that grey level."""
    colour, alpha = pixels[:3], pixels[3]
    content = alpha > alpha.max() // 4
    shows = (colour.min(axis=0) <= level - _FAINT) | (colour.max(axis=0) >= level + _FAINT)
    shows &= content
    total = max(1, int(np.count_nonzero(content)))
    kept = _dilated(shows, _RIM)
    if np.count_nonzero(content & ~kept) > _NEGLIGIBLE * total:
        radius = max(_RIM, round(_STROKE * min(alpha.shape)))
        cores = ~_dilated(~content, radius)
        bodies = content & _dilated(cores, radius + _RIM)
        for _ in range(_SWEEPS):
            kept = _spread(_spread(kept, bodies).T, bodies.T).T
    return int(np.count_nonzero(content & ~kept)) / total


def _dilated(mask: _Mask, radius: int) -> _Mask:
    """Grow a mask by `radius` each way, one axis at a time so that no mean rounds to zero."""
    for reach in ((radius, 0), (0, radius)):
        mask = np.asarray(PIL.Image.fromarray(mask * np.uint8(255)).filter(BoxBlur(reach))) > 0
    return mask


def _spread(marked: _Mask, region: _Mask) -> _Mask:
    """Add to `marked` each horizontal run of `region` that touches a marked pixel."""
    gaps = ~region
    gaps[:, 0] = True  # a run ends with its row
    runs = gaps.cumsum(dtype=np.int32).reshape(region.shape)
    is_touched = np.zeros(runs[-1, -1] + 1, bool)
    is_touched[runs[marked & region]] = True
    return marked | (is_touched[runs] & region)
