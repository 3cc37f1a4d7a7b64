"""Converts a decoded video frame to the picture that a player would show."""

import av
import numpy as np
import PIL.Image
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import Interpolation
from PIL.Image import Resampling, Transpose

from inlaid import cancellation
from inlaid.media.formats.isobmff import Crop
from inlaid.media.image.colour import ColourSpace, converted, for_video
from inlaid.media.image.display import drop_opaque_alpha

_WIDEST_PIXEL = 8  # an aspect beyond this is a broken header
# FFmpeg's default rounds deep colour down by a level or two, which HDR's curves would amplify.
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT

# (axes swapped, x reversed, y reversed)
_TURNS = {
    (False, True, False): Transpose.FLIP_LEFT_RIGHT,
    (False, False, True): Transpose.FLIP_TOP_BOTTOM,
    (False, True, True): Transpose.ROTATE_180,
    (True, False, False): Transpose.TRANSPOSE,
    (True, True, False): Transpose.ROTATE_270,
    (True, False, True): Transpose.ROTATE_90,
    (True, True, True): Transpose.TRANSVERSE,
}


def as_displayed(
    frame: av.VideoFrame, pixel_aspect: float, crop: Crop | None = None
) -> PIL.Image.Image:
    """Apply a frame's crop, colours, aspect and rotation. The result is RGB, or RGBA if needed."""
    space = ColourSpace.coded(frame.color_primaries, frame.color_trc)
    conversion = for_video(space, _side_data(frame, Type.ICC_PROFILE))
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    cancellation.check()
    pixels = frame.to_ndarray(
        format="rgba" if has_alpha else "rgb24", interpolation=_EXACT if conversion else None
    )
    cancellation.check()
    image = PIL.Image.fromarray(pixels)
    if has_alpha:
        image = drop_opaque_alpha(image)
    if crop:
        image = image.crop(crop)
    if conversion:
        image = converted(image, conversion)
    if (width := displayed_width(image.width, pixel_aspect)) != image.width:
        image = image.resize((width, image.height), Resampling.BICUBIC)
    turn = _turn(frame)
    return image if turn is None else image.transpose(turn)


def displayed_width(width: int, pixel_aspect: float) -> int:
    is_credible = 1 / _WIDEST_PIXEL <= pixel_aspect <= _WIDEST_PIXEL
    return max(1, round(width * pixel_aspect)) if is_credible else width


def _side_data(frame: av.VideoFrame, kind: Type) -> bytes | None:
    # Not frame.side_data, whose reference cycle keeps the pixels until the next collection.
    data = SideDataContainer(frame).get(kind)  # type: ignore[call-arg]
    return None if data is None else bytes(data)


def _turn(frame: av.VideoFrame) -> Transpose | None:
    """The frame's nearest quarter turn or mirroring. `frame.rotation` cannot tell the two apart."""
    if (matrix := _side_data(frame, Type.DISPLAYMATRIX)) is None:
        return None
    # The matrix takes (x, y) to (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()
    return _TURNS.get((False, a < 0, d < 0) if abs(a) >= abs(b) else (True, c < 0, b < 0))
