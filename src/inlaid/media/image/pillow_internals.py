"""The two things that are needed of Pillow and have no public interface."""

from typing import IO

import PIL.Image
from PIL.ExifTags import Base as Tag


def file_of(image: PIL.Image.Image) -> IO[bytes] | None:
    """An image's open file. A loaded image keeps it as `_fp`, if it may have more frames."""
    return getattr(image, "fp", None) or getattr(image, "_fp", None)


def allocate_tiff(image: PIL.Image.Image) -> None:
    """Allocate a TIFF's pixels ahead of Pillow, which would apply its process-wide limit."""
    tags = image.getexif()
    stored_size = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    image.im = PIL.Image.new(image.mode, stored_size, None).im
