"""Estimates, from a header, the longest library call in an image's decoding.

Such a call cannot be cancelled, so an image that has a long one is decoded in a child process.
The rates are processor time on one x86 core, for flat, photographic and noisy pictures.
"""

import PIL.Image

from inlaid.media import isolation
from inlaid.media.image.metadata import metadata_of

MAX_SECONDS = 0.8  # Under the promised second, and over a phone's 12-megapixel HEIC.

# Nanoseconds for each pixel and for each byte of the file, of decoders that take a file whole.
_DECODING = {
    "AVIF": (6, 140),
    "HEIF": (10, 180),
    "JPEG2000": (30, 180),
    "RAW": (1000, 0),  # A Bayer sensor takes 100. This allows for slower kinds, such as X-Trans.
    "TIFF": (6, 20),
    "WEBP": (6, 80),
}
_TIFF_COMPRESSIONS = {"raw": (0, 0), "lzma": (10, 80)}
_PROGRESSIVE_JPEG = (8, 0)  # Its scans are read in pieces, and then all its pixels made at once.
_MOST_BYTES_A_PIXEL = 4  # The rest of a larger file is other pages or frames.

# Nanoseconds for each pixel, of the slowest step from the decoded image to upright RGB.
_CONVERTING = {"CMYK": 60, "F": 35, "I": 35, "LAB": 60}
_ROTATING, _BLENDING, _STRETCHING = 4, 8, 15


def needs_child(image: PIL.Image.Image, file_bytes: int) -> bool:
    """Whether an opened, unloaded image should be decoded in a child process."""
    return not isolation.is_child and _longest_call_ns(image, file_bytes) > 1e9 * MAX_SECONDS


def _longest_call_ns(image: PIL.Image.Image, file_bytes: int) -> int:
    pixels = image.width * image.height
    rates = _DECODING.get(image.format or "", (0, 0))
    if image.format == "TIFF":
        rates = _TIFF_COMPRESSIONS.get(image.info.get("compression", ""), rates)
    elif image.info.get("progressive"):
        rates = _PROGRESSIVE_JPEG
    per_pixel, per_byte = rates
    width, height = shown = metadata_of(image).squared(image.size)
    return max(
        per_pixel * pixels + per_byte * min(file_bytes, _MOST_BYTES_A_PIXEL * pixels),
        _CONVERTING.get(image.mode, _ROTATING) * pixels,
        _BLENDING * width * height * image.has_transparency_data,
        _STRETCHING * width * height * (shown != image.size),
    )
