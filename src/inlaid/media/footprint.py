"""Claims room in the decoding budget for a picture or a video, from what its header states."""

import PIL.Image

from inlaid.media import budget
from inlaid.media.metadata import metadata_of

# Peak bytes for each pixel. Pillow keeps RGB in 4, and a picture is held as decoded, as converted
# and as turned or resized. Some decoders keep planes or canvases of their own beside those.
_PICTURE_BYTES = 12
_DECODER_BYTES = {"AVIF": 8, "HEIF": 8, "JPEG2000": 12, "RAW": 8, "WEBP": 12}
_ALPHA_BYTES = 4
_ANIMATION_BYTES = 8  # the frame before, and what to restore after this one
_FILTER_BYTES = 80  # Pillow's resizing weights, for each pixel along a side
_FRAMES_HELD = 16  # by a video decoder: references, and one on each thread


def claim_picture(image: PIL.Image.Image, *, is_animation: bool = False) -> None:
    per_pixel = _PICTURE_BYTES + _DECODER_BYTES.get(image.format or "", 0)
    per_pixel += _ALPHA_BYTES * image.has_transparency_data + _ANIMATION_BYTES * is_animation
    budget.claim(
        _bytes(*metadata_of(image).squared(image.size), per_pixel), is_lasting=is_animation
    )


def claim_array(width: int, height: int) -> None:
    budget.claim(_bytes(width, height, _PICTURE_BYTES + _ALPHA_BYTES))


def claim_video(width: int = 0, height: int = 0, bits_per_pixel: int = 0) -> None:
    """Without a size, this takes the smallest share: enough to read a header."""
    per_pixel = _PICTURE_BYTES + _FRAMES_HELD * bits_per_pixel // 8
    budget.claim(_bytes(width, height, per_pixel), is_lasting=True)


def _bytes(width: int, height: int, per_pixel: int) -> int:
    return width * height * per_pixel + (width + height) * _FILTER_BYTES
