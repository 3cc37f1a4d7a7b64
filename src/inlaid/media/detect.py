"""Telling an image from a recording from a video, by content."""

import os

from inlaid.media.image.opener import is_image
from inlaid.media.items import Audio, Image, Media, Video
from inlaid.media.source import Content, Reader, fetch
from inlaid.media.video.animation import is_animated


def from_file(path: str | os.PathLike[str], animations: bool = False) -> Media:
    """The item for a path or a URL. What a pipe or a URL gave is kept, so each is read once.

    An animated image is a picture, or with `animations` a video.
    """
    content = fetch(path, "file")
    kind = _kind_of(content, animations)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long URL)
        content.close()  # a folder's worth of items must not hold a descriptor each
        return kind(path)
    return kind(content)


def _kind_of(content: Content, animations: bool) -> type[Media]:
    if is_image(content):
        return Video if animations and is_animated(content) else Image
    from inlaid.media.container import open_container, picture_track

    with open_container(Reader(content), "an image, audio or video") as container:
        if picture_track(container) is not None:
            return Video
    return Audio
