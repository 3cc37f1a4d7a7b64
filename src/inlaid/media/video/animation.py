"""Reads an animated GIF, WebP, PNG or AVIF as a clip."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import accumulate, count
from typing import TypeVar

import PIL.Image

from inlaid.errors import InlaidError, InputError
from inlaid.media import budget, isolation, limits, peak_memory
from inlaid.media.errors import warn_of_damage
from inlaid.media.image import decode_time
from inlaid.media.image.display import upright
from inlaid.media.image.metadata import ANIMATED_FORMATS, metadata_of
from inlaid.media.image.opener import open_image
from inlaid.media.source import Content, Reader
from inlaid.media.video.clip import Clip, Frame

T = TypeVar("T")

_TOO_BRIEF_MS, DEFAULT_MS = 10, 100  # browsers lengthen a frame this brief to that
_GIF_TRAILER = b";"


class Animation(Clip):
    """An animated image. Each frame is drawn over the last, so timing decodes every frame."""

    def __init__(self, content: Content) -> None:
        self._content = content
        with open_image(Reader(content)) as image:
            limits.check_pixels(content.name, *image.size, limits.FRAME_PIXELS)
            self._in_child = decode_time.needs_child(image, content.size)
            nbytes = peak_memory.of_image(image, is_animation=True)
        budget.claim(nbytes + isolation.PROCESS_BYTES * self._in_child, is_video=True)
        *starts, end = accumulate(self._decode(_durations_ms), initial=0.0)
        limits.check_duration(content.name, end / 1000)
        super().__init__([start / 1000 for start in starts], end / 1000)

    def _frames(self, indices: list[int]) -> Generator[Frame]:
        with closing(self._decode(_pictures, indices)) as pictures:
            for index, picture in zip(indices, pictures, strict=True):
                yield Frame(float(self.times[index]), picture)

    def _decode(self, decoder: Callable[..., Generator[T]], *arguments: object) -> Generator[T]:
        if self._in_child:
            return isolation.run(decoder, self._content, *arguments)
        return decoder(self._content, *arguments)


def is_animated(content: Content) -> bool:
    """Whether an image file is an animation. False if its header does not open."""
    try:
        with open_image(Reader(content)) as image:
            return image.format in ANIMATED_FORMATS and metadata_of(image).is_animated
    except InputError:
        return False


def _first_frame(image: PIL.Image.Image) -> int:
    """The index at which the animation starts. An APNG may have a still before that."""
    return 1 if image.info.get("default_image") else 0


def _pictures(content: Content, indices: list[int]) -> Generator[PIL.Image.Image]:
    reader = Reader(content)
    with open_image(reader) as image:
        metadata_of(image)  # while the image still has its file
        first = _first_frame(image)
        for index in indices:
            while image.tell() < first + index:  # one long seek could not be cancelled
                reader.check_time()
                image.seek(image.tell() + 1)
                image.load()
            picture = upright(image, content.name)
            reader.check_time()
            with reader.paused():
                yield picture


def _durations_ms(content: Content) -> Generator[float]:
    reader = Reader(content)
    with open_image(reader) as image:
        yield from _time_frames(image, reader)


def _time_frames(image: PIL.Image.Image, reader: Reader) -> Iterator[float]:
    """Decode every frame, and yield its duration in milliseconds."""
    name, first = reader.content.name, _first_frame(image)
    for frames in count():
        reader.check_time()
        try:
            if not _step(image, first + frames, reader):
                return
            limits.check_frames(name, frames + 1)
            limits.check_pixels(name, *image.size, limits.FRAME_PIXELS)  # a GIF's frames can grow
            with reader.paused():
                budget.claim(peak_memory.of_image(image, is_animation=True), is_video=True)
            image.load()
        except (InlaidError, MemoryError, PIL.Image.DecompressionBombError):
            raise
        except Exception:  # damage, past which nothing can be drawn
            reader.check_time()
            if not frames:
                raise
            warn_of_damage(name, f"is damaged after frame {frames:,}, and ends there")
            return
        duration = image.info.get("duration") or 0
        yield duration if duration > _TOO_BRIEF_MS else DEFAULT_MS


def _step(image: PIL.Image.Image, number: int, reader: Reader) -> bool:
    """Seek to frame `number`; False if the animation is over. A GIF states no count of frames."""
    is_gif = image.format == "GIF"
    if not is_gif and number >= getattr(image, "n_frames", 1):
        return False
    try:
        image.seek(number)
    except EOFError:
        if is_gif and reader.content.read_at(reader.tell() - 1, 1) == _GIF_TRAILER:
            return False
        raise
    return True
