"""Converts any Pillow image to what a viewer would show. Every still passes through here."""

import io
from contextlib import suppress

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.Image import Resampling, Transpose

from inlaid import cancellation
from inlaid.media import limits
from inlaid.media.formats.isobmff import inside
from inlaid.media.image.colour import converted, for_still
from inlaid.media.image.metadata import metadata_of

_EXIF_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_OVERSHOOT = 0.1  # how far past black and white filtering may have pushed undeclared values


def upright(image: PIL.Image.Image, name: str) -> PIL.Image.Image:
    """Apply an image's metadata, giving a new RGB or RGBA image that has no metadata left."""
    stated = metadata_of(image)
    limits.check_pixels(name, *stated.squared(image.size), limits.IMAGE_PIXELS)
    image.load()  # before the tag is read: Pillow turns a TIFF as it loads, and drops the tag
    cancellation.check()
    turn = _EXIF_TURNS.get(stated.orientation or _orientation(image))
    shown = _to_rgb(image, stated.key_bits)
    if stated.crop and inside(stated.crop, shown.size):
        shown = shown.crop(stated.crop)
    profile = stated.profile or image.info.get("icc_profile")
    is_usable = isinstance(profile, bytes) and image.mode not in ("CMYK", "LAB")
    if conversion := for_still(stated.space, profile if is_usable else None):
        shown = converted(shown, conversion)
    if (size := stated.squared(shown.size)) != shown.size:
        shown = shown.resize(size, Resampling.BICUBIC)
    cancellation.check()
    if turn is not None:
        shown = shown.transpose(turn)
    elif shown is image:
        shown = image.copy()
    shown.info = {}
    return shown


def drop_opaque_alpha(rgba: PIL.Image.Image) -> PIL.Image.Image:
    """Convert to RGB if no pixel is transparent."""
    return rgba.convert("RGB") if rgba.getchannel("A").getextrema()[0] == 255 else rgba


def _orientation(image: PIL.Image.Image) -> int:
    # Not ImageOps.exif_transpose: that rewrites the tags, and fails on unrelated broken ones.
    with suppress(Exception):  # viewers show a picture whose tags are beyond reading
        return int(image.getexif().get(Tag.Orientation, 1))
    return 1


def _to_rgb(image: PIL.Image.Image, key_bits: int) -> PIL.Image.Image:
    """Convert to RGB, or to RGBA if any pixel is transparent."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = _deep_grey_to_8_bits(image)
    if image.mode == "CMYK":
        return _cmyk_to_rgb(image)
    if image.has_transparency_data:
        return drop_opaque_alpha(_to_rgba(image, key_bits))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_rgba(image: PIL.Image.Image, key_bits: int) -> PIL.Image.Image:
    key = image.info.get("transparency")
    if image.mode == "La":
        image = image.convert("LA")
    elif image.mode == "P":
        image = image.copy()  # converting writes the alpha values into the palette
    elif image.mode in ("L", "RGB") and key is not None and key_bits != 8:
        image = image.copy()  # Pillow brings the samples to 8 bits, but not the key
        if image.mode == "RGB":
            image.info["transparency"] = tuple(sample >> 8 for sample in key)
        elif key < 1 << key_bits:
            image.info["transparency"] = key * 255 // ((1 << key_bits) - 1)
    return image if image.mode == "RGBA" else image.convert("RGBA")


def _cmyk_to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Convert CMYK through its ICC profile, or by formula if it has no usable profile."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB")
            return transform.apply(image)
    return image.convert("RGB")


def _deep_grey_to_8_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Scale 16-bit or 32-bit grey to 8 bits. Pillow would clip nearly all of it to white."""
    values = np.asarray(image)
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits = tiff_tags.get(Tag.BitsPerSample, (16,))[0]
        grey = (values >> (bits - 8)).astype(np.uint8)  # as Pillow does for 16-bit colour
    else:
        grey = _scale_undeclared(values)
    if tiff_tags.get(Tag.PhotometricInterpretation) == 0:  # zero is white
        grey = ~grey
    if "transparency" in image.info:
        alpha = (values != image.info["transparency"]) * np.uint8(255)
        return PIL.Image.fromarray(np.dstack([grey, alpha]))
    return PIL.Image.fromarray(grey)


def _scale_undeclared(values: NDArray[np.int32 | np.float32]) -> NDArray[np.uint8]:
    """Scale 32-bit pixels from the first usual range that fits them, or else from their own."""
    finite = np.isfinite(values)
    black = float(values.min(where=finite, initial=0))
    white = float(values.max(where=finite, initial=0))
    for usual in (1, 255) if values.dtype.kind == "f" else (255, 65535):
        if black >= -_OVERSHOOT * white and white <= (1 + _OVERSHOOT) * usual:
            black, white = 0, usual
            break
    levels = values.astype(np.float32)
    levels *= 255 / (white - black)
    levels -= 255 * black / (white - black)
    return np.nan_to_num(levels.clip(0, 255, out=levels), copy=False).round().astype(np.uint8)
