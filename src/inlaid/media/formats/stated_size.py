"""Reads the size that a container states, since FFmpeg plays a truncated file without warning."""

import re
from itertools import islice
from typing import IO

from inlaid.media.formats import matroska
from inlaid.media.formats.isobmff import UNBOUNDED, Box
from inlaid.media.source import Content, Reader

_RIFF_PLACEHOLDER = 0x7FFF0000  # writers to a pipe put a size from here up, meaning "unknown"
_MOST_BOXES = 64  # a file with more is fragmented, and each fragment is a small part of it


def stated_size(content: Content) -> int | None:
    """The bytes that a WAV, AVI, AIFF, MP4 or Matroska file says it has, if it says so."""
    head = content.read_at(0, 8)
    if head[:4] in (b"RIFF", b"FORM"):
        size = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        return 8 + size if size < _RIFF_PLACEHOLDER else None
    if head[4:8] == b"ftyp":
        return _end_of_media_box(Reader(content).file, content.size)
    if head[:4] == matroska.SIGNATURE:
        return matroska.stated_size(Reader(content).file)
    return None


def mp3_states_length(content: Content) -> bool:
    """Whether an MP3 begins with a Xing or VBRI header. Without one, FFmpeg guesses the length."""
    start = 0
    if (tag := content.read_at(0, 10)).startswith(b"ID3"):  # its size has 7 bits to a byte
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    return re.search(rb"(Xing|Info)\0\0\0|VBRI", content.read_at(start, 64)) is not None


def _end_of_media_box(file: IO[bytes], size: int) -> int | None:
    """Where an MP4's `mdat` box says that it ends, if the file ends with or inside that box."""
    for box in islice(Box(file, b"", 0, UNBOUNDED).children(), _MOST_BOXES):
        if box.end >= size:  # Only `mdat` counts, since phones append trailers that are no boxes.
            return box.end if box.kind == b"mdat" and box.end < UNBOUNDED else None
    return None
