"""A decoded video frame to the picture that a player would show."""

import av
import numpy as np
import PIL.Image
from av.sidedata.sidedata import SideDataContainer, Type
from PIL.Image import Resampling, Transpose

from inlaid.media.pixels import upright_rgb

_WIDEST_PIXEL = 8  # an aspect beyond this is a broken header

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


def as_displayed(frame: av.VideoFrame, pixel_aspect: float) -> PIL.Image.Image:
    """PyAV applies the frame's colour range and matrix; shape and orientation are left to us."""
    if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        image = upright_rgb(PIL.Image.fromarray(frame.to_ndarray(format="rgba")))
    else:
        image = PIL.Image.fromarray(frame.to_ndarray(format="rgb24"))
    if pixel_aspect != 1 and 1 / _WIDEST_PIXEL <= pixel_aspect <= _WIDEST_PIXEL:
        width = max(1, round(image.width * pixel_aspect))
        image = image.resize((width, image.height), Resampling.BICUBIC)
    turn = _turn(frame)
    return image if turn is None else image.transpose(turn)


def _turn(frame: av.VideoFrame) -> Transpose | None:
    """The nearest quarter turn or mirroring. `frame.rotation` cannot tell the two apart."""
    # Not frame.side_data, whose reference cycle keeps the pixels until the next collection.
    matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
    if matrix is None:
        return None
    # The matrix takes (x, y) to (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()
    return _TURNS.get((False, a < 0, d < 0) if abs(a) >= abs(b) else (True, c < 0, b < 0))
