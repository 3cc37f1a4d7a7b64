"""Tells from a file's content whether it is an image, audio, video, a document or text."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from inlaid.media.document.load import has_pages
from inlaid.media.errors import warn
from inlaid.media.image.opener import is_image
from inlaid.media.items import Audio, Document, Image, Media, Video
from inlaid.media.source import Content, Reader, fetch, name_of
from inlaid.media.text import is_text, load_text
from inlaid.media.video.animation import is_animated


def from_file(path: str | os.PathLike[str], animations: bool = False) -> Media:
    """Make the `Image`, `Audio` or `Video` for a path or a URL. A pipe or a URL is read only once.

    An animated image becomes an `Image`, or with `animations` a `Video`.
    """
    content = fetch(path, "file")
    return _item(_kind_of(content, animations), path, content)


def attachment(source: str | Content, options: Mapping[str, Any]) -> Media | str:
    """As `from_file` and `with_options`, but a file may also be a `Document`, or its text."""
    content = source if isinstance(source, Content) else fetch(source, "file")
    if has_pages(content):
        return with_options(_item(Document, source, content), options)
    if not is_image(content) and is_text(content):
        with closing(content):
            return load_text(content).rstrip() + "\n\n"
    kind = _kind_of(content, animations=bool(options.get("fps") or options.get("max_frames")))
    return with_options(_item(kind, source, content), options)


def with_options(item: Media, options: Mapping[str, Any]) -> Media:
    """The item with those of a command's flags that apply to its kind."""
    if options.get("track") and isinstance(item, Video):
        name = name_of(item.source, item.modality)
        warn(name, "is a video, so --track is not applied", "save that track as a sound file")
    return replace(item, **{name: value for name, value in options.items() if hasattr(item, name)})


def _item(kind: type[Media], path: str | os.PathLike[str] | Content, content: Content) -> Media:
    # Path.is_file raises on a long URL.
    if not isinstance(path, Content) and os.path.isfile(path):  # noqa: PTH113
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
