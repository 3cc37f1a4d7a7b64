"""An Image to its pixels."""

import PIL.Image

from inlaid.media import footprint, limits
from inlaid.media.arrays import image_from_array
from inlaid.media.content import Reader, blaming
from inlaid.media.image_file import open_image
from inlaid.media.items import Image
from inlaid.media.locks import lock_for
from inlaid.media.pixels import upright_rgb
from inlaid.media.refusal import refusal
from inlaid.media.source import is_encoded, name_of, opened


def load_image(item: Image) -> PIL.Image.Image:
    """A new, upright RGB image; of an animation, the first frame."""
    return load_pixels(item.source, item.modality)


def load_pixels(source: object, noun: str) -> PIL.Image.Image:
    if is_encoded(source):
        with opened(source, noun) as content, open_image(reader := Reader(content)) as image:
            with reader.paused():
                footprint.claim_picture(image)
            return upright_rgb(image)
    name = name_of(source, noun)
    if not isinstance(source, PIL.Image.Image):
        return upright_rgb(image_from_array(source, name))
    if 0 in source.size:
        raise refusal(name, "is empty", "pass an image with pixels in it")
    limits.check_pixels(name, *source.size, limits.IMAGE_PIXELS)
    footprint.claim_picture(source)
    with lock_for(source), blaming(name):  # it may have yet to read its file
        if getattr(source, "tile", None) and getattr(source, "fp", None) is None:
            raise refusal(name, "its file was closed before it was read", "call .load() first")
        return upright_rgb(source)
