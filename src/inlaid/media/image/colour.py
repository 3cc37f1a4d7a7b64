"""Converts colours for an ordinary screen: HDR is tone-mapped, and wide gamuts become sRGB."""

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ImageFilter import Color3DLUT

from inlaid import cancellation

Conversion = Callable[[PIL.Image.Image], PIL.Image.Image]  # from RGB to RGB
_Floats = NDArray[np.float64]

# x and y of white, red, green and blue. The keys are ITU-T H.273's code points.
_BT709 = (0.3127, 0.3290, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
_BT2020 = (0.3127, 0.3290, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_PRIMARIES = {1: _BT709, 9: _BT2020, 11: (0.314, 0.351, *_P3), 12: (0.3127, 0.3290, *_P3)}
_LINEAR, _PQ, _HLG = 8, 16, 18
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)

_WHITE_NITS = 203  # HDR's reference white (ITU-R BT.2408)
_KNEE = 0.7  # of reference white: light below it is kept, and all above is compressed
_VIDEO_GAMMA = 2.4  # of the screen that ordinary video is made for (ITU-R BT.1886)
_LUT_SIDE = 52  # a node at every fifth level
_BAND_PIXELS = 1 << 21

# A still is converted only if that moves these greys, or the tints of these colours, by more levels
# than this. Gamma 1.8 moves greys by 18. Display P3 moves tints by 17, and BT.2020 by 23.
_GREYS = [(level,) * 3 for level in (64, 128, 192)]
_COLOURS = [rgb for rgb in product((80, 176), repeat=3) if len(set(rgb)) > 1]
_GREY_TOLERANCE, _COLOUR_TOLERANCE = 28, 20


@dataclass(frozen=True)
class ColourSpace:
    primaries: tuple[float, ...] = _BT709
    hdr: int | None = None  # the code point of PQ or HLG
    gamma: float | None = None  # light = value ** gamma; None for the screen's own curve
    is_narrow: bool = False  # black is 16 and white is 235

    @classmethod
    def coded(cls, primaries: int, transfer: int, is_narrow: bool = False) -> "ColourSpace":
        """Make one from H.273 code points. Those that differ little from BT.709 count as it."""
        hdr = transfer if transfer in (_PQ, _HLG) else None
        gamma = 1.0 if transfer == _LINEAR else None
        return cls(_PRIMARIES.get(primaries, _BT2020 if hdr else _BT709), hdr, gamma, is_narrow)


def for_still(space: ColourSpace | None, profile: bytes | None) -> Conversion | None:
    """The conversion for a still. None for colours near sRGB, which reference processors keep."""
    if profile and not (space and space.hdr):
        return _from_profile(profile)
    return None if space is None else _for_still(space)


def for_video(space: ColourSpace, profile: bytes | None) -> Conversion | None:
    """The conversion for a video frame. None if the frame needs no conversion."""
    if space == ColourSpace():
        return for_still(None, profile)
    return _lut_conversion(space, is_video=True)


def converted(image: PIL.Image.Image, conversion: Conversion) -> PIL.Image.Image:
    """Apply a conversion to a copy of an RGB or RGBA image, in bands so as to be cancellable."""
    result, rows = PIL.Image.new("RGB", image.size), max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        cancellation.check()
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(conversion(band if band.mode == "RGB" else band.convert("RGB")), (0, top))
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result


@lru_cache(maxsize=16)
def _for_still(space: ColourSpace) -> Conversion | None:
    if not (space.hdr or space.is_narrow):
        try:
            if _is_near(255 * _shown(np.divide(_GREYS + _COLOURS, 255), space, is_video=False)):
                return None
        except np.linalg.LinAlgError:  # the primaries span no colours
            return None
    return _lut_conversion(space, is_video=False)


def _is_near(shown: _Floats) -> bool:
    """Whether a colour space is near sRGB, judged by how it has `shown` the test colours."""
    moves = shown - (_GREYS + _COLOURS)
    greys, colours = moves[: len(_GREYS)], moves[len(_GREYS) :]
    tints = colours - colours.mean(axis=1, keepdims=True)
    return not (abs(greys).max() > _GREY_TOLERANCE or abs(tints).mean() > _COLOUR_TOLERANCE)


@lru_cache(maxsize=8)
def _from_profile(profile: bytes) -> Conversion | None:
    """The conversion for an RGB or grey ICC profile. None if it is near sRGB, or unusable."""
    from PIL import ImageCms

    if (space := _profile_code_points(profile)) and space.hdr:
        return _lut_conversion(space, is_video=False)
    mode = "L" if profile[16:20] == b"GRAY" else "RGB"

    def transform(flags: ImageCms.Flags) -> Conversion:
        srgb, intent = ImageCms.createProfile("sRGB"), ImageCms.Intent.RELATIVE_COLORIMETRIC
        flags |= ImageCms.Flags.NOCACHE | ImageCms.Flags.BLACKPOINTCOMPENSATION  # threads share it
        cms = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", intent, flags=flags)
        return cms.apply

    try:
        exact = transform(ImageCms.Flags.NOOPTIMIZE)  # quick to build, and slow to apply
        if mode == "L":
            ramp = PIL.Image.frombytes("L", (256, 1), bytes(range(256)))
            curve = np.asarray(exact(ramp))[0, :, 1]
            is_near = _is_near(np.vstack([curve[np.array(_GREYS)], _COLOURS]).astype(np.float64))
            return None if is_near else lambda image: image.point(curve.tolist() * 3)
        probes = PIL.Image.fromarray(np.array([_GREYS + _COLOURS], np.uint8))
        is_near = _is_near(np.array(exact(probes), np.float64)[0])
        return None if is_near else transform(ImageCms.Flags.NONE)
    except ImageCms.PyCMSError:
        return None


def _profile_code_points(profile: bytes) -> ColourSpace | None:
    """The colour space in a profile's `cicp` tag. In an HDR profile it outranks the curves."""
    count = min(int.from_bytes(profile[128:132]), (len(profile) - 132) // 12, 100)
    for tag, start, _ in struct.iter_unpack(">4sII", profile[132:][: 12 * max(count, 0)]):
        if tag == b"cicp" and start + 10 <= len(profile):
            return ColourSpace.coded(profile[start + 8], profile[start + 9])
    return None


@lru_cache(maxsize=8)
def _lut_conversion(space: ColourSpace, *, is_video: bool) -> Conversion:
    """Build a conversion from a curve for each channel and an interpolated 3D lookup table."""
    levels = np.arange(256) / 255
    if space.is_narrow:
        levels = ((255 * levels - 16) / 219).clip(0, 1)
    if space.gamma:  # near black, linear values are too steep to interpolate
        levels = _from_linear(levels**space.gamma, is_video)
    curve = np.rint(255 * levels).astype(int).tolist() * 3
    nodes = np.indices((_LUT_SIDE,) * 3).reshape(3, -1).T[:, ::-1] / (_LUT_SIDE - 1)  # red first
    table = _shown(nodes, ColourSpace(space.primaries, space.hdr), is_video=is_video)
    lut = Color3DLUT(_LUT_SIDE, table.astype(np.float32).ravel())
    if space.gamma or space.is_narrow:
        return lambda image: image.point(curve).filter(lut)
    return lambda image: image.filter(lut)


def _shown(values: _Floats, space: ColourSpace, *, is_video: bool) -> _Floats:
    """Convert `[n, 3]` values in 0..1 from `space` to an ordinary screen's colours."""
    if space.hdr:
        light = (_pq_nits(values) if space.hdr == _PQ else _hlg_nits(values)) / _WHITE_NITS
    else:
        light = values**space.gamma if space.gamma else _to_linear(values, is_video)
    light = (light @ np.linalg.solve(_to_cones(_BT709), _to_cones(space.primaries)).T).clip(0)
    if space.hdr:  # above the knee, a hyperbola that leaves it at slope 1 and tends to white
        excess = (light - _KNEE).clip(0)
        light -= excess**2 / (excess + 1 - _KNEE)
    return _from_linear(light.clip(0, 1), is_video)


def _to_cones(primaries: tuple[float, ...]) -> _Floats:
    """The matrix from linear RGB to cone responses, with white at 1 (Bradford adaptation)."""
    x, y = np.reshape(primaries, (4, 2)).T
    cones = _BRADFORD @ np.array([x, y, 1 - x - y])
    colours = cones[:, 1:] / cones[:, :1]
    return colours * np.linalg.solve(colours, np.ones(3))


def _pq_nits(values: _Floats) -> _Floats:
    """Convert PQ values to nits (SMPTE ST 2084)."""
    root = values ** (32 / 2523)
    return 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)


def _hlg_nits(values: _Floats) -> _Floats:
    """Convert HLG values to nits, on the 1,000-nit reference screen of ITU-R BT.2100."""
    bright = (np.exp((values - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(values <= 0.5, values**2 / 3, bright)
    return 1000 * scene * (scene @ [[0.2627], [0.6780], [0.0593]]) ** 0.2


def _to_linear(values: _Floats, is_video: bool) -> _Floats:
    if is_video:
        return values**_VIDEO_GAMMA
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def _from_linear(light: _Floats, is_video: bool) -> _Floats:
    if is_video:
        return light ** (1 / _VIDEO_GAMMA)
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
