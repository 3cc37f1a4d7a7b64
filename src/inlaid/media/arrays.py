"""Checks the layout and the scale of a caller's array of pixels or samples."""

from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from inlaid.media import budget, limits, peak_memory
from inlaid.media.errors import input_error, reason

_ROUNDING = 1e-3  # how far outside 0..1 arithmetic may have left a float pixel
_HEADROOM = 8.0  # float samples past ±1 are loud; past this they are unscaled integers
_MOST_CHANNELS = 64


def as_array(source: object, name: str) -> NDArray[Any]:
    """View a caller's array or tensor as a numpy array of real numbers."""
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        remedy = "pass a numpy array, or a tensor after .detach().cpu()"
        raise input_error(name, f"cannot be read as an array ({reason(error)})", remedy) from error
    if array.dtype.kind not in "buif":
        raise input_error(name, f"holds values of type {array.dtype}", "pass real numbers")
    if not array.size:
        raise input_error(name, "is empty", "pass an array with values in it")
    return array


def image_from_array(source: object, name: str) -> PIL.Image.Image:
    """Convert an array of pixels to an 8-bit image."""
    pixels = _channels_last(as_array(source, name), name)
    limits.check_pixels(name, pixels.shape[1], pixels.shape[0], limits.IMAGE_PIXELS)
    budget.claim(peak_memory.of_array(pixels.shape[1], pixels.shape[0]))
    return PIL.Image.fromarray(_to_8_bits(pixels, name))


def samples_from_array(source: object, name: str) -> NDArray[Any]:
    """View an array of samples as [channels, time], keeping its type."""
    samples = np.atleast_2d(as_array(source, name))
    if samples.ndim > 2 or min(samples.shape) > _MOST_CHANNELS:
        remedy = "pass [time], [time, channels] or [channels, time]"
        raise input_error(name, "is not shaped like sound", remedy)
    if samples.dtype.kind == "f":
        low, high = _finite_range(samples, name)
        if max(-low, high) > _HEADROOM:
            raise input_error(name, f"floats run from {low:g} to {high:g}", "scale them to ±1")
    elif samples.dtype.kind == "b" or samples.dtype.itemsize > 4:
        remedy = "cast it to the type it was recorded in, such as int16"
        raise input_error(name, f"{samples.dtype} does not say how loud a sample is", remedy)
    return samples.T if samples.shape[0] > samples.shape[1] else samples


def _channels_last(array: NDArray[Any], name: str) -> NDArray[Any]:
    """View pixels as [H, W] or [H, W, 2..4]. An ambiguous shape is read as channels last."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] <= 4:
        return array[..., 0] if array.shape[2] == 1 else array
    if array.ndim == 2:
        return array
    raise input_error(name, "is not shaped like an image", "pass [H, W], [H, W, C] or [C, H, W]")


def _to_8_bits(array: NDArray[Any], name: str) -> NDArray[np.uint8]:
    kind, size = array.dtype.kind, array.dtype.itemsize
    if (kind, size) == ("u", 1):
        return array
    if (kind, size) == ("u", 2):
        return np.asarray(array >> 8, np.uint8)
    white = 1 if kind in "bf" else 255
    low, high = _finite_range(array, name)
    if low < -_ROUNDING or high > white + _ROUNDING:
        cause = f"{array.dtype} pixels run from {low:g} to {high:g}"
        raise input_error(name, cause, f"scale them to 0..{white}, or pass uint8 or uint16")
    levels: NDArray[np.float32] = np.multiply(array, 255 / white, dtype=np.float32)
    return levels.round(out=levels).astype(np.uint8)


def _finite_range(array: NDArray[Any], name: str) -> tuple[float, float]:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise input_error(name, "holds NaN or infinity", "replace those values")
    return low, high
