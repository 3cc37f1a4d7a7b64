"""Finds the links of a chained Ogg file. FFmpeg stops at a link with another rate or codec."""

from inlaid.media.formats.byte_range import ByteRange
from inlaid.media.source import Content, Reader

_PAGE = b"OggS\0"
_FIRST_PAGE = _PAGE + b"\2" + bytes(8)  # of a stream: the flag that says so, and position zero
_HEADER_BYTES = 27
_MOST_PAGE_BYTES = _HEADER_BYTES + 255 + 255 * 255
_SCAN_BYTES = 1 << 18


def ogg_link(reader: Reader, start: int) -> ByteRange | None:
    """The link that begins at `start`. None unless the file is Ogg."""
    content, offset = reader.content, start
    while content.read_at(offset, len(_FIRST_PAGE)) == _FIRST_PAGE:  # one for each of its streams
        reader.check_time()
        offset = _end_of_page(content, offset)
    if offset == start:
        return None
    while scanned := content.read_at(offset, _SCAN_BYTES + len(_FIRST_PAGE)):
        reader.check_time()
        if (found := scanned.find(_FIRST_PAGE)) >= 0:
            return ByteRange(start, offset + found)
        offset += _SCAN_BYTES
    tail = max(start, content.size - _MOST_PAGE_BYTES)
    found = content.read_at(tail, _MOST_PAGE_BYTES).rfind(_PAGE)
    missing = _end_of_page(content, tail + found) - content.size if found >= 0 else 0
    return ByteRange(start, content.size, missing=max(0, missing))


def _end_of_page(content: Content, page: int) -> int:
    count = int.from_bytes(content.read_at(page + _HEADER_BYTES - 1, 1))
    return page + _HEADER_BYTES + count + sum(content.read_at(page + _HEADER_BYTES, count))
