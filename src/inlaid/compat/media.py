"""Released functions of `inlaid.media` that the package itself does not call."""

import PIL.Image

from inlaid.media.image.background import flattened
from inlaid.media.image.display import upright
from inlaid.media.image.load import load_with_alpha


def upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    return flattened(upright(image, "image"))


def load_pixels(source: object, noun: str) -> PIL.Image.Image:
    return flattened(load_with_alpha(source, noun))
