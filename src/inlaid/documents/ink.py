"""Measures the marks on a page's picture: whether it is blank, which way is up, and how much text
each part of it could hold. These check a model that would otherwise write what is not there."""

from collections.abc import Iterable

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageFilter

from inlaid.results import Box

# Sizes are in pixels of the page at this longer side, where 10-point text is about 20 high.
SIDE = 1600
STROKE = 15  # Anything dark and wider than this is a shadow, a punched hole or a picture.
CONTRAST = 48  # Of 255. Paper's grain, and print that shows through it, are fainter.
LEAST_GLYPH = 32  # The area of a small digit once it is blurred. A speck of dust has less.
EDGE, MARGIN = 0.025, 0.1  # Shares of a side: where a scanner leaves lines, and where holes are.
# Squares in which letters of several sizes run together, and how tall the blots must then be.
BLOTS, SIDEWAYS = (4, 8, 16), 0.4
# For telling up from down: the width of a strip in which a skewed line is still level, the
# heights that a line may have, and by how many standard errors one answer must lead.
STRIP, LINE_HEIGHTS, SURE = 128, range(9, 64), 3.0

Grey = NDArray[np.uint8]
Mask = NDArray[np.bool_]


class Ink:
    def __init__(self, picture: PIL.Image.Image) -> None:
        size = [max(1, round(side * SIDE / max(picture.size))) for side in picture.size]
        self._grey = picture.convert("L").resize((size[0], size[1]), PIL.Image.Resampling.BILINEAR)
        grey = np.asarray(self._grey)
        darkest, lightest = _spread(grey, np.minimum, STROKE), _spread(grey, np.maximum, STROKE)
        contrast = lightest - darkest
        self._dark = (contrast > CONTRAST) & (grey - darkest < contrast // 2)
        # A mark is a top left corner of something dark. A printed character has one at least.
        around = np.pad(self._dark, 1)
        before = around[:-2, :-2] | around[:-2, 1:-1] | around[:-2, 2:] | around[1:-1, :-2]
        self._marks = np.argwhere(self._dark & ~before) / np.array(grey.shape)  # [marks, 2]

    def marks(self, boxes: Iterable[Box | None] = (None,)) -> int:
        """How many marks lie in any of the boxes. None stands for the whole page."""
        (y, x), inside, slack = self._marks.T, np.zeros(len(self._marks), bool), 0.004
        for left, top, right, bottom in {box or (0, 0, 1, 1) for box in boxes}:
            inside |= (left - slack <= x) & (x <= right) & (top - slack <= y) & (y <= bottom)
        return int(inside.sum())

    def is_blank(self) -> bool:
        """Whether the page has no stroke of a glyph's size, and no shape inside its margins."""
        smooth = np.asarray(self._grey.filter(ImageFilter.BoxBlur(1)))
        if smooth.mean() < 128:  # Light on dark, as on a slide.
            smooth = 255 - smooth
        paper = _spread(_spread(smooth, np.maximum, STROKE), np.minimum, STROKE)
        is_rim = _steps(paper, 2 * STROKE + 1) > CONTRAST  # A hole's rim is as thin as a stroke.
        strokes = _inside((paper - smooth > CONTRAST * 2 // 3) & ~is_rim, EDGE)
        if _spread(strokes.astype(np.uint8), np.add, STROKE).max() >= LEAST_GLYPH:
            return False
        coarse = _inside(np.asarray(self._grey.reduce(12)), MARGIN)
        return bool(_steps(coarse, 3).max() <= CONTRAST)

    def likely_turns(self) -> list[int]:
        """The quarter turns, anticlockwise, that may make the text upright; the likeliest first.

        Words are wider than they are high. In Latin script, more ink rises above a line's small
        letters than hangs below them; other scripts differ, so the page as it is stays a candidate.
        """
        if max((_elongation(self._dark, size) for size in BLOTS), key=abs) < -SIDEWAYS:
            return [1, 3, 0] if _ascenders_lead(np.rot90(self._dark)) > 0 else [3, 1, 0]
        return [2, 0] if _ascenders_lead(self._dark) < -SURE else [0]


def _spread(values: Grey, combine: np.ufunc, size: int) -> Grey:
    """Reduce the square of `size` around each pixel with `combine`, as a maximum filter does."""
    for _ in range(2):
        padded = np.pad(values, [(size // 2,) * 2, (0, 0)], "edge")
        result = padded[: len(values)].copy()
        for shift in range(1, size):
            combine(result, padded[shift : shift + len(values)], out=result)
        values = result.T
    return values


def _steps(values: Grey, size: int) -> Grey:
    return _spread(values, np.maximum, size) - _spread(values, np.minimum, size)


def _inside(values: Grey | Mask, share: float) -> NDArray[np.uint8]:
    top, left = (int(share * side) for side in values.shape)
    return values[top : len(values) - top, left : values.shape[1] - left].view(np.uint8)


def _elongation(dark: Mask, size: int) -> float:
    """The logarithm of width over height of the blots that the ink makes in squares of `size`."""
    blots = np.asarray(PIL.Image.fromarray(255 * _inside(dark, EDGE)).reduce(size)) > 0
    level, upright = (np.count_nonzero(np.diff(blots, axis=axis)) for axis in (0, 1))
    return float(np.log((level + 100) / (upright + 100)))  # A few marks prove nothing.


def _ascenders_lead(dark: Mask) -> float:
    """A sign test over pieces of lines: positive if most have more ink above their core."""
    votes = []
    for profile in np.add.reduceat(dark, range(0, dark.shape[1], STRIP), axis=1, dtype=int).T:
        edges = np.flatnonzero(np.diff(profile > profile.min(), prepend=False, append=False))
        for line in (profile[top:end] - profile.min() for top, end in edges.reshape(-1, 2)):
            if len(line) in LINE_HEIGHTS and line.max() > STRIP / 5:
                core = np.flatnonzero(line > line.max() * 0.45)
                above, below = line[: max(core[0] - 1, 0)].sum(), line[core[-1] + 2 :].sum()
                votes.append(np.sign(above - below))
    return float(sum(votes) / np.sqrt(np.count_nonzero(votes) or 1))
