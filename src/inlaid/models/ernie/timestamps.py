"""Draws each frame's time onto it, which is how ERNIE is told the time."""

import io
from pathlib import Path

import font_roboto  # type: ignore[import-untyped]
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from inlaid.errors import one_line
from inlaid.media import Frame
from inlaid.weights import Checkpoint

ROBOTO = "Roboto-Regular.ttf"


class Stamp:
    def __init__(self, checkpoint: Checkpoint, font: str | None) -> None:
        """Uses the checkpoint's own font file, and failing that Roboto, as in training."""
        name = Path(font or ROBOTO).name
        path = checkpoint.find(name) or Path(font_roboto.font_directory, ROBOTO)
        try:
            self._font = path.read_bytes()
            ImageFont.truetype(io.BytesIO(self._font))
        except OSError as error:
            raise checkpoint.unreadable(name, one_line(error)) from None

    def __call__(self, frame: Frame) -> Pillow.Image:
        picture = frame.image.copy()
        if size := min(picture.size) // 10:
            minutes, seconds = divmod(frame.time, 60)
            hours, minutes = divmod(int(minutes), 60)
            ImageDraw.Draw(picture).text(
                (0, 0),
                f"time: {hours:02d}:{minutes:02d}:{seconds:05.2f}",
                font=ImageFont.truetype(io.BytesIO(self._font), size),
                fill="black",
                stroke_width=size // 10,
                stroke_fill="white",
            )
        return picture
