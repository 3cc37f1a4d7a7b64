"""Estimates, from a header, the most bytes that decoding and resizing an image or a video holds."""

import PIL.Image

from inlaid.media.image.metadata import metadata_of

# Peak bytes for each pixel. Pillow keeps RGB in 4, and a picture is held as decoded, as converted
# and as turned or resized. Some decoders keep planes or canvases of their own beside those.
_PICTURE_BYTES = 12
_DECODER_BYTES = {"AVIF": 8, "HEIF": 8, "JPEG2000": 12, "RAW": 8, "WEBP": 12}
_ALPHA_BYTES = 4
_ANIMATION_BYTES = 8  # the frame before, and what to restore after this one
_FILTER_BYTES = 80  # Pillow's resizing weights, for each pixel along a side
_FRAMES_HELD = 16  # by a video decoder: references, and one on each thread


def of_image(image: PIL.Image.Image, *, is_animation: bool = False) -> int:
    per_pixel = _PICTURE_BYTES + _DECODER_BYTES.get(image.format or "", 0)
    per_pixel += _ALPHA_BYTES * image.has_transparency_data + _ANIMATION_BYTES * is_animation
    return _bytes(*metadata_of(image).squared(image.size), per_pixel)


def of_array(width: int, height: int) -> int:
    return _bytes(width, height, _PICTURE_BYTES + _ALPHA_BYTES)


def of_video(width: int, height: int, bits_per_pixel: int) -> int:
    return _bytes(width, height, _PICTURE_BYTES + _FRAMES_HELD * bits_per_pixel // 8)


def _bytes(width: int, height: int, per_pixel: int) -> int:
    return width * height * per_pixel + (width + height) * _FILTER_BYTES
