"""Reads what a picture's file states about its display, and how many pictures the file holds.

Pillow passes on only some of this. The rest is read from the file, while the image still has it.
"""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import PIL.Image
from PIL.ExifTags import Base as Tag

from inlaid.media.formats import tiff
from inlaid.media.formats.isobmff import Box, Collection, Crop, clean_aperture
from inlaid.media.image import pillow_internals
from inlaid.media.image.colour import ColourSpace

ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # the further images of others are not frames
_KEPT_AS = "_inlaid_metadata"
_MALFORMED = (
    struct.error,
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    SyntaxError,
    TypeError,
    ValueError,
)
_JP2_EXIF, _JP2_XMP = b"JpgTiffExif->JP2", bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_GAIN_MAP = re.compile(rb"(?i)gain-?map|urn:iso:std:iso:ts:21496")
_MOST_VIEWS = 16
_SQUARE_ENOUGH = 1.05  # a fine fax has 204 x 196 dots an inch
_LONGEST_PIXEL = 4.2  # an aspect beyond this is a careless header


@dataclass
class Metadata:
    space: ColourSpace | None = None
    profile: bytes | None = None  # ICC
    crop: Crop | None = None
    pixel_aspect: float = 1.0  # width over height, in the image that Pillow loads
    orientation: int | None = None  # EXIF's, where Pillow does not find it
    key_bits: int = 8  # of each sample in a PNG's transparent colour
    pictures: int | None = 1  # pages or views, not previews; None for several, uncounted
    is_animated: bool = False

    def squared(self, size: tuple[int, int]) -> tuple[int, int]:
        """Stretch `size` to square pixels. The coarser axis grows, so that no detail is lost."""
        width, height = size
        if _SQUARE_ENOUGH < self.pixel_aspect <= _LONGEST_PIXEL:
            return round(width * self.pixel_aspect), height
        if 1 / _LONGEST_PIXEL <= self.pixel_aspect < 1 / _SQUARE_ENOUGH:
            return width, round(height / self.pixel_aspect)
        return size


def metadata_of(image: PIL.Image.Image) -> Metadata:
    """Read an image's metadata, and cache it on the image. Call before `load` closes the file."""
    kept_for, stated = vars(image).get(_KEPT_AS, (None, None))
    page = 0 if image.format in ANIMATED_FORMATS else image.tell()
    if kept_for != page:
        stated = Metadata()
        with suppress(*_MALFORMED):  # viewers show a picture whose metadata is beyond reading
            _read(image, stated)
        vars(image)[_KEPT_AS] = page, stated
    return stated


def _read(image: PIL.Image.Image, stated: Metadata) -> None:
    info, file = image.info, pillow_internals.file_of(image)
    if nclx := info.get("nclx_profile"):
        stated.space = ColourSpace.coded(nclx["color_primaries"], nclx["transfer_characteristics"])
    if ("gamma" in info or "chromaticity" in info) and "srgb" not in info:
        primaries = info.get("chromaticity", ())
        gamma = 1 / info["gamma"] if 0.1 < info.get("gamma", 0) < 10 else None
        is_usable = len(primaries) == 8 and all(0 <= value <= 1 for value in primaries)
        is_usable = is_usable and min(primaries[:2]) > 0.1
        stated.space = ColourSpace(primaries if is_usable else ColourSpace.primaries, gamma=gamma)
    if image.format is None:  # an edited copy, which the file's geometry may no longer fit
        return
    if image.format in ("WEBP", "PNG", "AVIF"):
        stated.is_animated = getattr(image, "is_animated", False)
    elif image.format in ("TIFF", "HEIF") and getattr(image, "is_animated", False):
        stated.pictures = None
    stated.pixel_aspect = _aspect_from_density(image)
    if file is not None and (read := _READERS.get(image.format)):
        position = file.tell()
        try:
            read(image, file, stated)
        finally:
            file.seek(position)


def _aspect_from_density(image: Any) -> float:
    if image.format == "TIFF":
        tags = image.tag_v2
        is_wide = tags[Tag.ImageWidth] > tags[Tag.ImageLength]
        across, down = tags.get(Tag.XResolution), tags.get(Tag.YResolution)
        if tags.get(Tag.Orientation, 1) > 4 or (image.width > image.height) != is_wide:
            across, down = down, across  # Pillow turns a TIFF as it loads
    else:
        densities = (image.info.get(key) for key in ("jfif_density", "aspect", "dpi"))
        across, down = next(filter(None, densities), (1, 1))
    with suppress(TypeError, ZeroDivisionError):
        return float(down) / float(across)
    return 1.0


def _read_png(image: PIL.Image.Image, file: IO[bytes], stated: Metadata) -> None:
    position, kind = 8, b""
    while kind != b"IDAT":
        file.seek(position)
        size, kind, fields = struct.unpack(">I4s9s", file.read(17))
        if kind == b"IHDR":
            stated.key_bits = fields[8]
        elif kind == b"cICP":
            stated.space = ColourSpace.coded(fields[0], fields[1], is_narrow=not fields[3])
        position += 12 + size


def _read_gif(image: PIL.Image.Image, file: IO[bytes], stated: Metadata) -> None:
    from PIL.GifImagePlugin import GifImageFile

    file.seek(12)
    if code := file.read(1)[0]:
        stated.pixel_aspect = (code + 15) / 64
    file.seek(0)
    frames = GifImageFile(file)  # asking the caller's image would rewind it
    stated.is_animated = True  # stands if the next line fails, on a damaged second frame
    stated.is_animated = frames.is_animated


def _read_bmp(image: PIL.Image.Image, file: IO[bytes], stated: Metadata) -> None:
    file.seek(14)
    header = file.read(124)
    if header[0] == 124 and header[56:60] == b"DEBM":  # version 5, with an embedded profile
        start, size = struct.unpack_from("<II", header, 112)
        stated.profile = Box(file, b"", 14 + start, 14 + start + size).read()


def _read_tiff(image: PIL.Image.Image, file: IO[bytes], stated: Metadata) -> None:
    directories = tiff.directories(file)
    if sum(all(directory.size) for directory in directories) > 1:  # or else the next is cut off
        stated.pictures = len(tiff.pages(directories))


def _read_heif(image: PIL.Image.Image, file: IO[bytes], stated: Metadata) -> None:
    """Read a HEIF's or AVIF's boxes. libheif crops and rotates a HEIF; an AVIF comes as stored."""
    root = Box.whole(file)
    stated.is_animated |= image.format == "HEIF" and any(root.find(b"moov"))
    collection = Collection.read(root)
    stated.pictures, is_turned = collection.pictures, False
    for kind, fields in collection.properties:
        if kind == b"colr" and fields.startswith(b"nclx"):
            stated.space = ColourSpace.coded(*struct.unpack_from(">HH", fields, 4))
        elif kind == b"pasp":
            stated.pixel_aspect = int.from_bytes(fields[:4]) / int.from_bytes(fields[4:8])
        elif kind == b"clap" and image.format == "AVIF":
            stated.crop = clean_aperture(fields, image.size)
        elif kind == b"irot" and image.format == "HEIF":
            is_turned = fields[0] % 2 == 1
    if is_turned:
        stated.pixel_aspect = 1 / stated.pixel_aspect


def _read_jp2(image: PIL.Image.Image, file: IO[bytes], stated: Metadata) -> None:
    root = Box.whole(file)
    for box in root.find(b"jp2h", b"colr"):
        if (fields := box.read())[0] in (2, 3):
            stated.profile = fields[3:]
    for box in root.find(b"uuid"):
        if (fields := box.read()).startswith(_JP2_EXIF):
            (exif := PIL.Image.Exif()).load(fields[16:])
            stated.orientation = exif.get(Tag.Orientation, stated.orientation)
        elif fields.startswith(_JP2_XMP) and stated.orientation is None:
            match = re.search(rb"tiff:Orientation(?:=.|>)(\d)", fields)
            stated.orientation = int(match[1]) if match else None


def _read_mpo(image: Any, file: IO[bytes], stated: Metadata) -> None:
    """Count a multi-picture JPEG's views, but not its previews, depth maps or gain maps."""
    from PIL.MpoImagePlugin import MpoImageFile

    entries = image.mpinfo[0xB002][:_MOST_VIEWS]
    file.seek(0)
    count = 1
    views = MpoImageFile(file)  # stepping through the caller's image would change it
    for number, entry in enumerate(entries[1:], 1):
        kind = entry["Attribute"]["MPType"]
        if "Thumbnail" not in kind:
            views.seek(number)
            is_map = any(_GAIN_MAP.search(segment) for _, segment in views.applist)
            is_alike = (views.size, views.mode) == (image.size, image.mode)
            count += kind.startswith("Multi-Frame") or (is_alike and not is_map)
    stated.pictures = count


_READERS = {
    "AVIF": _read_heif,
    "BMP": _read_bmp,
    "GIF": _read_gif,
    "HEIF": _read_heif,
    "JPEG2000": _read_jp2,
    "MPO": _read_mpo,
    "PNG": _read_png,
    "TIFF": _read_tiff,
}
