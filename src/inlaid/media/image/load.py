"""Loads an `Image` item as upright RGB pixels."""

import io
from collections.abc import Iterator
from typing import IO, cast

import PIL.Image
from PIL.ExifTags import Base as Tag

from inlaid.errors import InputError
from inlaid.media import budget, isolation, limits, peak_memory
from inlaid.media.arrays import image_from_array
from inlaid.media.errors import as_input_errors, input_error, warn, warn_of_damage
from inlaid.media.image import decode_time, repair
from inlaid.media.image.background import flattened
from inlaid.media.image.display import upright
from inlaid.media.image.metadata import metadata_of
from inlaid.media.image.opener import begins_with_preview, open_image
from inlaid.media.items import Image
from inlaid.media.source import Content, Reader, is_encoded, name_of, opened
from inlaid.media.source.deferred import Deferred
from inlaid.media.source.locks import lock_for

_UNDECODED = (128, (128, 128, 128))  # what a JPEG decoder shows where it has no data


def load_image(item: Image) -> PIL.Image.Image:
    """Decode to a new, upright RGB image. Of several pages or frames, take the first and warn."""
    return flattened(load_with_alpha(item.source, item.modality))


def load_with_alpha(source: object, noun: str) -> PIL.Image.Image:
    """Decode to a new, upright image: RGBA if any pixel is transparent, and otherwise RGB.

    `noun` is what messages call a source that has no name.
    """
    if is_encoded(source):
        with opened(source, noun) as content:
            return _from_file(content)
    if isinstance(source, Deferred):
        return source.load()
    name = name_of(source, noun)
    if not isinstance(source, PIL.Image.Image):
        return upright(image_from_array(source, name), name)
    if 0 in source.size:
        raise input_error(name, "is empty", "pass an image with pixels in it")
    limits.check_pixels(name, *source.size, limits.IMAGE_PIXELS)
    with lock_for(source), as_input_errors(name):  # it may have yet to read its file
        budget.claim(peak_memory.of_image(source))
        return _from_pillow(source, name, noun)


def _from_file(content: Content) -> PIL.Image.Image:
    """Decode a file, or failing that a copy whose missing end has been repaired."""
    try:
        return _decode(content)
    except InputError as error:
        may_be_cut = isinstance(error.__cause__, OSError)  # not a limit, nor the clock
        if not (may_be_cut and (whole := repair.repaired(Reader(content)))):
            raise
    return _decode(Content(content.name, io.BytesIO(whole)))


def _decode(content: Content) -> PIL.Image.Image:
    reader = Reader(content)
    with open_image(reader) as image:
        in_child = decode_time.needs_child(image, content.size)
        with reader.paused():
            budget.claim(peak_memory.of_image(image) + isolation.PROCESS_BYTES * in_child)
        if not in_child:
            picture = _first_picture(image, content.name)
            if _is_jpeg_ending_in_grey(image) and repair.jpeg_ends_early(reader):
                loss = "lacks its last pixels, which are left grey"
                warn_of_damage(content.name, loss)
            return picture
    del image  # Its decoder may hold a copy of the file.
    (picture,) = isolation.run(_yield_picture, content)
    return picture


def _yield_picture(content: Content) -> Iterator[PIL.Image.Image]:
    yield _from_file(content)


def _is_jpeg_ending_in_grey(image: PIL.Image.Image) -> bool:
    corner = image.width - 1, image.height - 1
    return image.format in ("JPEG", "MPO") and image.getpixel(corner) in _UNDECODED


def _from_pillow(image: PIL.Image.Image, name: str, noun: str) -> PIL.Image.Image:
    """Convert a caller's image, or read its file where Pillow would show less than that holds."""
    file = cast("IO[bytes] | None", getattr(image, "fp", None))
    if getattr(image, "tile", None) and file is None:
        raise input_error(name, "its file was closed before it was read", "call .load() first")
    if image.format == "TIFF" and image.tell() == 0:
        if file is not None and begins_with_preview(file):
            return load_with_alpha(file, noun)
        if Tag.DNGVersion in getattr(image, "tag_v2", ()):
            raise input_error(name, "is the thumbnail of a camera raw file", "pass the file itself")
    try:
        return _first_picture(image, name)
    except OSError:
        if file is None or image.tell() or image.format not in ("JPEG", "PNG", "JPEG2000"):
            raise
    return load_with_alpha(file, noun)


def _first_picture(image: PIL.Image.Image, name: str) -> PIL.Image.Image:
    """Make the current page or frame upright, and warn if others are left out."""
    stated, picture = metadata_of(image), upright(image, name)
    if image.tell() and image.format != "HEIF":  # the caller chose this one
        return picture
    if stated.is_animated:
        is_readable = image.format != "HEIF"
        remedy = "pass its file as a Video" if is_readable else "convert it to MP4"
        warn(name, "is animated, and only its first frame is read", remedy)
    elif stated.pictures != 1:
        loss = f"has {stated.pictures or 'several'} pages or pictures, and only the first is read"
        is_tiff = image.format == "TIFF"
        warn(name, loss, f"pass {'it as a Document' if is_tiff else 'each as an image of its own'}")
    return picture
