"""What the header of a Matroska or WebM file states, where FFmpeg does not pass it on."""

from collections.abc import Iterator
from typing import IO

from inlaid.media.formats.isobmff import UNBOUNDED

SIGNATURE = b"\x1a\x45\xdf\xa3"

# Element ids.
_SEGMENT, _TRACKS, _TRACK_ENTRY, _VIDEO, _CLUSTER = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x1F43B675
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right, bottom

_Extent = tuple[int, int]  # the offsets at which an element's contents start and end


def stated_size(file: IO[bytes]) -> int | None:
    """The file's size in bytes. None if it was written as a stream."""
    _, end = next(_find(file, (0, UNBOUNDED), _SEGMENT), (0, UNBOUNDED))
    return None if end == UNBOUNDED else end


def pixel_crops(file: IO[bytes]) -> Iterator[list[int]]:
    """For each video track, how many pixels to cut from its left, top, right and bottom."""
    for video in _find(file, (0, UNBOUNDED), _SEGMENT, _TRACKS, _TRACK_ENTRY, _VIDEO):
        yield [_number(file, video, edge) for edge in _PIXEL_CROPS]


def _find(file: IO[bytes], parent: _Extent, *path: int) -> Iterator[_Extent]:
    """The EBML elements at `path`, among those before the first frames."""
    position, end = parent
    while position < end:
        file.seek(position)
        element, size = _variable_integer(file), _variable_integer(file)
        if not (element and size) or element == _CLUSTER:
            return
        start, marker = file.tell(), 1 << size.bit_length() - 1  # the bit that gives its width
        is_unknown = size == 2 * marker - 1
        position = end if is_unknown else min(start + size - marker, end)
        if element == path[0]:
            yield from (
                _find(file, (start, position), *path[1:]) if path[1:] else [(start, position)]
            )


def _variable_integer(file: IO[bytes]) -> int:
    """An EBML number, whose first byte's leading zeros count the bytes after it. 0 if invalid."""
    first = file.read(1)
    return int.from_bytes(first + file.read(8 - first[0].bit_length())) if any(first) else 0


def _number(file: IO[bytes], parent: _Extent, element: int) -> int:
    """The value of an unsigned integer element, or 0 if there is none."""
    for start, end in _find(file, parent, element):
        file.seek(start)
        return int.from_bytes(file.read(min(end - start, 8)))
    return 0
