"""Tells from a file's content whether it is an image, audio or video."""

import os

from inlaid.media.image.opener import is_image
from inlaid.media.items import Audio, Image, Media, Video
from inlaid.media.source import Content, Reader, fetch
from inlaid.media.video.animation import is_animated


def from_file(path: str | os.PathLike[str], animations: bool = False) -> Media:
    """Make the `Image`, `Audio` or `Video` for a path or a URL. A pipe or a URL is read only once.

    An animated image becomes an `Image`, or with `animations` a `Video`.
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
