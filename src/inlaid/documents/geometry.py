"""Boxes on a page's picture, which are shares of its width and height."""

import math
from collections.abc import Iterable

import PIL.Image
import PIL.ImageStat

from inlaid.results import Box


def in_pixels(box: Box, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The box in pixels of a picture of `size`. It lies inside, and holds at least one pixel."""
    (left, top, right, bottom), (width, height) = box, size
    x, y = min(int(left * width), width - 1), min(int(top * height), height - 1)
    return x, y, max(math.ceil(right * width), x + 1), max(math.ceil(bottom * height), y + 1)


def turned(picture: PIL.Image.Image, turns: int) -> PIL.Image.Image:
    """The picture after so many quarter turns, anticlockwise."""
    return picture.rotate(90 * turns, expand=True) if turns else picture


def turned_back(box: Box, turns: int) -> Box:
    """Where a box of a `turned` picture lies in the original."""
    for _ in range(turns):
        left, top, right, bottom = box
        box = round(1 - bottom, 6), left, round(1 - top, 6), right
    return box


def grown(box: Box, by: float) -> Box:
    left, top, right, bottom = box
    return max(left - by, 0), max(top - by, 0), min(right + by, 1), min(bottom + by, 1)


def on_white(picture: PIL.Image.Image, size: tuple[int, int], at: int = 0) -> PIL.Image.Image:
    """A white canvas of `size`, with the picture `at` so many pixels from its top left corner."""
    canvas = PIL.Image.new("RGB", size, "white")
    canvas.paste(picture, (at, at))
    return canvas


def erased(picture: PIL.Image.Image, boxes: Iterable[Box]) -> PIL.Image.Image:
    """A copy with the boxes painted in the colour of the paper, which is the median."""
    rest, paper = picture.copy(), tuple(PIL.ImageStat.Stat(picture).median)
    for box in boxes:
        rest.paste(paper, in_pixels(grown(box, 0.002), picture.size))
    return rest
