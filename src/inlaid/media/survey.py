"""What a recording's header says of it."""

from inlaid.media.image.opener import is_image
from inlaid.media.items import Audio, Video
from inlaid.media.source import Reader, opened


def has_sound(item: Audio | Video) -> bool:
    return survey(item)[1]


def survey(item: Audio | Video) -> tuple[float, bool]:
    """A file's length in seconds, or 0 if it states none, and whether it has a sound track."""
    with opened(item.source, item.modality) as content:
        if is_image(content):
            return 0, False
        from inlaid.media.container import open_container

        with open_container(Reader(content), "audio or video") as container:
            return (container.duration or 0) / 1e6, bool(container.streams.audio)
