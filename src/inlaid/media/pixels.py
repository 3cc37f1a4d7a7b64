"""Any Pillow image to the RGB that a person would see. Every route passes through here."""

import io
from contextlib import suppress

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.Image import Transpose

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


def upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """A new image. It has no metadata, so it cannot be turned a second time."""
    image.load()  # before the tag is read: Pillow turns a TIFF as it loads, and drops the tag
    turn = _exif_turn(image)
    rgb = _to_rgb(image)
    if turn is not None:
        rgb = rgb.transpose(turn)
    elif rgb is image:
        rgb = image.copy()
    rgb.info = {}
    return rgb


def _exif_turn(image: PIL.Image.Image) -> Transpose | None:
    # Not ImageOps.exif_transpose: that rewrites the tags, and fails on unrelated broken ones.
    with suppress(Exception):  # viewers show a picture whose tags are beyond reading
        return _EXIF_TURNS.get(image.getexif().get(Tag.Orientation, 1))
    return None


def _to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey_to_8_bits(image).convert("RGB")
    if image.mode == "CMYK":
        return _cmyk_to_rgb(image)
    if image.has_transparency_data:
        return _onto_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _onto_white(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode == "La":
        image = image.convert("LA")
    elif image.mode == "P":
        image = image.copy()  # converting writes the alpha values into the palette
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _cmyk_to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Through the press profile where there is a usable one: inks mean little without it."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB")
            return transform.apply(image)
    return image.convert("RGB")


def _deep_grey_to_8_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Scale, where Pillow's own conversion would clip nearly everything to white."""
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
        grey[values == image.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)


def _scale_undeclared(values: NDArray[np.int32 | np.float32]) -> NDArray[np.uint8]:
    """32-bit pixels state no range: take the first usual one that fits, else their own."""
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
