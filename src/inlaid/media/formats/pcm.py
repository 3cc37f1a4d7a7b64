"""Finds the true extent of the sound in a WAV, RF64, Wave64, AIFF, AU or CAF file.

A program that writes to a pipe, or is killed, cannot go back to put the length in the header, and
FFmpeg stops where the header says. So FFmpeg is shown the file with its true length written in.
"""

import re
from typing import Literal, NamedTuple

from inlaid import cancellation
from inlaid.media.formats.byte_range import ByteRange
from inlaid.media.source import Content

_MOST_CHUNKS = 256
_TAIL_BYTES = 4 << 20  # searched for metadata, which may hold cover art
_METADATA = re.compile(
    rb"LIST|list|[iI][dD]3|TAG|cue |bext|iXML|_PMX|smpl|levl|ANNO|NAME|AUTH|COMT|MARK|APPL|info"
)
_SURELY_METADATA = rb"LIST....(INFO|adtl)|(id3|ID3) ....ID3"
_MOST_CANDIDATES = 256  # sound spells one of those names a few times in a megabyte at most


class _Field(NamedTuple):
    """A number in a header, which counts bytes from `origin`."""

    offset: int
    width: int
    order: Literal["little", "big"]
    origin: int

    def read(self, content: Content) -> int:
        return int.from_bytes(content.read_at(self.offset, self.width), self.order)

    def ending_at(self, end: int) -> tuple[int, bytes]:
        """The patch that makes this size reach `end`. All ones means "to the file's end"."""
        size = min(end - self.origin, 256**self.width - 1)
        return self.offset, size.to_bytes(self.width, self.order)


class _Layout(NamedTuple):
    """How a format frames its chunks: a name, a size, and the padded content."""

    first: int  # the offset of the first chunk
    sound: bytes  # the name of the one with the samples
    order: Literal["little", "big"]
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    counts_header: bool = False

    def size_of(self, chunk: int) -> _Field:
        offset = chunk + self.name_bytes
        origin = chunk if self.counts_header else offset + self.size_bytes
        return _Field(offset, self.size_bytes, self.order, origin)

    def after(self, content: Content, chunk: int) -> int:
        size = self.size_of(chunk)
        length = size.read(content)
        return size.origin + length + -length % self.alignment


_WAV = _Layout(12, b"data", "little")
_LAYOUTS = {
    rb"(RIFF|RF64|BW64)....WAVE": _WAV,
    rb"RIFX....WAVE": _Layout(12, b"data", "big"),
    rb"FORM....AIF[FC]": _Layout(12, b"SSND", "big"),
    rb"riff.{20}wave": _Layout(40, b"data", "little", 16, 8, 8, counts_header=True),
    rb"caff\0\x01": _Layout(8, b"data", "big", size_bytes=8, alignment=1),
    rb"\.snd": _Layout(0, b"", "big"),  # AU has a header, and no chunks
}


def _is_placeholder(size: int) -> bool:
    """Whether a size means "unknown": at or just under the largest integer, signed or not."""
    return 0x7EFF0000 <= size <= 0x8000FFFF or size >> 16 == 0xFFFF or size >= 1 << 62


def pcm_range(content: Content, start: int = 0) -> ByteRange | None:
    """The bytes of the recording that begins at `start`. None for any other format."""
    head = content.read_at(start, 32)
    layout = _layout_of(head)
    if layout is None or (found := _find_sound(content, start, head, layout)) is None:
        return None
    first, size = found
    stated = size.read(content)
    stated_end = size.origin + stated
    if stated_end > content.size and not _is_placeholder(stated):
        # Some writers put the whole file's size there, which is no sign of a loss.
        missing = stated_end - content.size
        return ByteRange(start, content.size, missing=missing if missing > first - start else 0)

    end = None
    if first < stated_end <= content.size:
        # Not every writer pads the chunk, so look for what follows in both places.
        for after in (stated_end + -stated % layout.alignment, stated_end):
            if (end := _end_of_metadata(content, after, layout)) is not None:
                break
    patches, metadata = [], 0
    if end is None:
        end = _end_of_sound(content, first, layout)
        patches, metadata = [size.ending_at(end)], content.size - end
    if head.startswith(b"FORM"):  # FFmpeg also trusts the size of the whole
        patches.append(_Field(start + 4, 4, "big", start + 8).ending_at(end))
    return ByteRange(start, end, tuple(patches), trailer=metadata)


def _layout_of(head: bytes) -> _Layout | None:
    return next((v for magic, v in _LAYOUTS.items() if re.match(magic, head, re.DOTALL)), None)


def _find_sound(
    content: Content, start: int, head: bytes, layout: _Layout
) -> tuple[int, _Field] | None:
    """The offset of the samples, and the header's field that gives their size."""
    if not layout.sound:
        first = start + int.from_bytes(head[4:8])
        return (first, _Field(start + 8, 4, "big", first)) if start < first < content.size else None
    chunk = start + layout.first
    for _ in range(_MOST_CHUNKS):
        if content.read_at(chunk, 4) == layout.sound:
            size = layout.size_of(chunk)
            first = size.offset + size.width
            if head[12:16] == b"ds64":
                size = _Field(start + 28, 8, "little", first)
            return (first, size) if first < content.size else None
        chunk = layout.after(content, chunk)
    return None


def _end_of_metadata(content: Content, offset: int, layout: _Layout) -> int | None:
    """The end of the recording if only chunks and tags lie from `offset` on, or else None."""
    for _ in range(_MOST_CHUNKS):
        head, left = content.read_at(offset, 32), content.size - offset
        if _layout_of(head):
            return offset
        is_tag = re.match(rb"ID3[\2-\4]\0|APETAGEX", head) or (head[:3], left) == (b"TAG", 128)
        if is_tag or left < 8:
            return content.size
        if not (layout.sound and re.match(rb"[\w(][\w() -]{3}", head)):
            return None
        offset = layout.after(content, offset)
        if offset >= content.size + layout.alignment:  # a chunk that was cut off, or none at all
            return content.size if re.match(_SURELY_METADATA, head, re.DOTALL) else None
    return content.size


def _end_of_sound(content: Content, first: int, layout: _Layout) -> int:
    """The offset at which metadata follows sound of unknown size, or else the file's size."""
    tail = max(first, content.size - _TAIL_BYTES)
    names = _METADATA.finditer(content.read_at(tail, _TAIL_BYTES))
    for _, name in zip(range(_MOST_CANDIDATES), names, strict=False):
        cancellation.check()
        offset = tail + name.start()
        if content.size - offset >= 8 and _end_of_metadata(content, offset, layout) is not None:
            return offset
    return content.size
