"""Opens a `Video` item as a clip."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import PIL.Image

from inlaid.media.errors import input_error
from inlaid.media.image.opener import is_image
from inlaid.media.items import Video
from inlaid.media.source import Content, is_encoded, name_of, opened
from inlaid.media.video.animation import DEFAULT_MS, Animation, is_animated
from inlaid.media.video.clip import Clip
from inlaid.media.video.frame_list import FrameList


@contextmanager
def open_video(item: Video) -> Iterator[Clip]:
    """Open a video. The clip's frames can be read until the block ends."""
    with ExitStack() as stack:
        if is_encoded(item.source):
            clip = _from_file(stack.enter_context(opened(item.source, item.modality)))
        else:
            clip = _from_frames(item)
        yield stack.enter_context(closing(clip))


def _from_file(content: Content) -> Clip:
    if is_image(content):
        if is_animated(content):
            return Animation(content)
        return FrameList([content], 1000 / DEFAULT_MS, content.name)
    from inlaid.media.video.ffmpeg_clip import FFmpegClip

    return FFmpegClip(content)


def _from_frames(item: Video) -> Clip:
    name, frames = name_of(item.source, item.modality), item.source
    if isinstance(frames, PIL.Image.Image):
        if getattr(frames, "is_animated", False):  # stepping through it would change it
            raise input_error(
                name, "is an open animation", "pass its file, or a list of its frames"
            )
        frames = [frames]
    return FrameList(frames, float(item.fps or 1), name)
