"""A clip made of an image file: an animated GIF, WebP, PNG or AVIF, or any still as one frame."""

from collections.abc import Generator, Iterator
from itertools import accumulate, count

import PIL.Image

from inlaid.media import footprint, limits
from inlaid.media.clip import Clip, Frame
from inlaid.media.content import Content, Reader
from inlaid.media.image_file import open_image
from inlaid.media.pixels import upright_rgb

_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # the further images of others are not frames
_TOO_BRIEF_MS, _DEFAULT_MS = 10, 100  # browsers lengthen a frame this brief to that


class Animation(Clip):
    """Each frame is drawn over the one before, so timing them means decoding them all once."""

    def __init__(self, content: Content) -> None:
        reader = Reader(content)
        with open_image(reader) as image:
            *starts, end = accumulate(_durations_ms(image, reader), initial=0.0)
        limits.check_duration(content.name, end / 1000)
        super().__init__([start / 1000 for start in starts], end / 1000)
        self._content = content

    def _frames(self, indices: list[int]) -> Generator[Frame]:
        reader = Reader(self._content)
        with open_image(reader) as image:
            for index in indices:
                if index:
                    image.seek(index)
                frame = Frame(float(self.times[index]), upright_rgb(image))
                reader.check_time()
                with reader.paused():
                    yield frame


def is_animated(content: Content) -> bool:
    with open_image(Reader(content)) as image:
        return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def _durations_ms(image: PIL.Image.Image, reader: Reader) -> Iterator[float]:
    name = reader.content.name
    limits.check_pixels(name, *image.size, limits.FRAME_PIXELS)
    with reader.paused():
        footprint.claim_picture(image, is_animation=True)
    image.load()
    for frames in count(1):
        reader.check_time()
        limits.check_frames(name, frames)
        duration = image.info.get("duration") or 0
        yield duration if duration > _TOO_BRIEF_MS else _DEFAULT_MS
        if image.format not in _ANIMATED_FORMATS:
            return
        try:
            image.seek(frames)
            image.load()
        except Exception:  # the end, or damage, past which nothing can be drawn
            return
