"""How large a container says it is. FFmpeg plays a truncated one without a word."""

import re
import struct

from inlaid.media.source import Content

_RIFF_PLACEHOLDER = 0x7FFF0000  # writers to a pipe put a size from here up, meaning "unknown"
_MOST_BOXES = 64  # a file with more is fragmented, and each fragment is a small part of it


def stated_size(content: Content) -> int | None:
    """In bytes, for WAV, AVI, AIFF, MP4 and Matroska, unless it was written as a stream."""
    head = content.read_at(0, 128)
    if head[:4] in (b"RIFF", b"FORM"):
        size = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        return 8 + size if size < _RIFF_PLACEHOLDER else None
    if head[4:8] == b"ftyp":
        return _end_of_media_boxes(content)
    if head[:4] == b"\x1a\x45\xdf\xa3":
        return _end_of_segment(head)
    return None


def mp3_states_length(content: Content) -> bool:
    """Whether its first frame is a Xing or VBRI header. Without one, FFmpeg guesses the length."""
    start = 0
    if (tag := content.read_at(0, 10)).startswith(b"ID3"):  # its size has 7 bits to a byte
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    return re.search(rb"(Xing|Info)\0\0\0|VBRI", content.read_at(start, 64)) is not None


def _end_of_media_boxes(content: Content) -> int | None:
    start = 0
    for _ in range(_MOST_BOXES):
        size, kind, long_size = struct.unpack(">I4sQ", content.read_at(start, 16).ljust(16, b"\0"))
        start += long_size if size == 1 else size
        if size == 0 or start >= content.size:
            return start if kind == b"mdat" else None  # phones append trailers that are no boxes
    return None


def _end_of_segment(head: bytes) -> int | None:
    _, _, rest = head.partition(b"\x18\x53\x80\x67")
    if not rest:
        return None
    width = 9 - rest[0].bit_length()  # an EBML number: leading zeros give its width in bytes
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(rest[:width]) & unknown
    return None if size == unknown else len(head) - len(rest) + width + size
