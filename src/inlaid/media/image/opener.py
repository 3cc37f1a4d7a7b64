"""Opens the supported image formats with Pillow, leaving its process-wide settings alone.

`PIL.Image.open` would try every registered format, and refuse a 200-megapixel photo unless a global
were raised. So the formats' own openers are called, under this package's limit.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import IO

import PIL.Image

from inlaid.media import limits
from inlaid.media.errors import input_error, reason
from inlaid.media.formats import tiff
from inlaid.media.formats.signatures import is_recording, unreadable
from inlaid.media.image import pillow_internals
from inlaid.media.source import Content, Reader

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "ICO", "JPEG2000", "QOI")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

_Opener = Callable[[IO[bytes], str], PIL.Image.Image]


def is_image(content: Content) -> bool:
    """Whether a file begins as a supported image format or a camera's raw file does."""
    return bool(_openers(content)) or tiff.has_raw_signature(content.read_at(0, 16))


def begins_with_preview(file: IO[bytes]) -> bool:
    """Whether the first picture of a TIFF file is only a preview."""
    directories = tiff.directories(file)
    is_raw = tiff.is_raw(_head(file), directories)
    return is_raw or _page_behind_preview(directories) is not None


@contextmanager
def open_image(reader: Reader) -> Iterator[PIL.Image.Image]:
    """Open an image, reading only its header. A failure inside the block becomes an InputError."""
    name = reader.content.name
    with reader.decoding():
        try:
            image = _read_header(reader)
            limits.check_pixels(name, *image.size, limits.IMAGE_PIXELS)
            if image.format == "TIFF":
                pillow_internals.allocate_tiff(image)
            yield image
        except PIL.Image.DecompressionBombError as error:
            cause = "has more pixels than Pillow allows in this format"
            raise input_error(name, cause, "scale it down, or convert it to PNG or JPEG") from error


def _read_header(reader: Reader) -> PIL.Image.Image:
    content, complaint, file = reader.content, None, reader.file
    head, directories = _head(file), tiff.directories(file)
    if tiff.is_raw(head, directories):
        from inlaid.media.image.camera_raw import RawImageFile

        return RawImageFile(reader)
    if page := _page_behind_preview(directories):
        header = tiff.header_for(head, page)
        file = Reader(
            Content.spool(content.name, chain([header], content.chunks(len(header))))
        ).file
    for opener in _openers(content):
        file.seek(0)
        try:
            return opener(file, "")
        except (SyntaxError, OSError, ValueError, RuntimeError) as error:
            complaint = error
    if complaint is None and is_recording(content):
        raise input_error(
            content.name, "is audio or video, not an image", "pass it as Audio or Video"
        )
    raise unreadable(content, "an image", reason(complaint) if complaint else None) from complaint


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(16)


def _page_behind_preview(directories: list[tiff.Directory]) -> tiff.Directory | None:
    pages = tiff.pages(directories)
    return pages[0] if pages and pages[0] is not directories[0] else None


def _openers(content: Content) -> list[_Opener]:
    """The openers whose signature fits the file. Only AVIF and HEIF can both fit."""
    PIL.Image.init()
    head = content.read_at(0, 16)
    is_iso = head[4:8] == b"ftyp"  # whose leading box size can pass for ICO's signature
    openers: list[_Opener] = []
    for name in ("AVIF",) if is_iso else _FORMATS:
        opener, accepts = PIL.Image.OPEN[name]
        with suppress(IndexError, struct.error):  # shorter than the signature
            if accepts and accepts(head):
                openers.append(opener)
    if is_iso and head[8:12] in _HEIF_BRANDS:
        from pillow_heif import HeifImageFile

        openers.append(HeifImageFile)
    return openers
