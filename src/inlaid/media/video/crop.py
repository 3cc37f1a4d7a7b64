"""The crop that a video's container states. FFmpeg's decoders apply only the stream's own."""

from collections.abc import Iterator
from typing import IO

import av

from inlaid.media.formats.isobmff import Box, Crop, inside, track_aperture

# Matroska's element ids.
_TRACK_ENTRIES = (0x18538067, 0x1654AE6B, 0xAE)  # Segment, Tracks, TrackEntry
_VIDEO, _CLUSTER = 0xE0, 0x1F43B675
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right, bottom

_Extent = tuple[int, int]


def stated_crop(file: IO[bytes], track: av.VideoStream) -> Crop | None:
    formats, size = track.container.format.name.split(","), (track.width, track.height)
    root = Box.whole(file)
    if "mp4" in formats:
        return track_aperture(root, track.id, size)
    if "matroska" not in formats:
        return None
    position = [other.index for other in track.container.streams.video].index(track.index)
    for number, video in enumerate(_find(file, (0, root.end), *_TRACK_ENTRIES, _VIDEO)):
        if number == position:
            left, top, right, bottom = (_number(file, video, edge) for edge in _PIXEL_CROPS)
            return inside((left, top, size[0] - right, size[1] - bottom), size)
    return None


def _find(file: IO[bytes], parent: _Extent, *path: int) -> Iterator[_Extent]:
    """The contents of the EBML elements at `path`, among those before the first frames."""
    position, end = parent
    while position < end:
        file.seek(position)
        element, size = _variable_integer(file), _variable_integer(file)
        if not (element and size) or element == _CLUSTER:
            return
        start = file.tell()
        position = start + size - (1 << size.bit_length() - 1)  # less the bit that marks its width
        if element == path[0]:
            extent = start, min(position, end)
            yield from _find(file, extent, *path[1:]) if path[1:] else [extent]


def _variable_integer(file: IO[bytes]) -> int:
    """The leading zeros of the first byte count the bytes that follow. 0 if there is none."""
    first = file.read(1)
    return int.from_bytes(first + file.read(8 - first[0].bit_length())) if any(first) else 0


def _number(file: IO[bytes], parent: _Extent, element: int) -> int:
    for start, end in _find(file, parent, element):
        file.seek(start)
        return int.from_bytes(file.read(min(end - start, 8)))
    return 0
