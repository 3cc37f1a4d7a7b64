"""Repairs a picture file that has all its pixels and lacks only its end.

Pillow's switch for truncated files is process-wide, and lets missing pixels pass as well.
"""

import hashlib
import io
import re
import struct
import zlib
from collections.abc import Iterator

from inlaid.media.errors import warn_of_damage
from inlaid.media.formats.isobmff import Box
from inlaid.media.source import Content, Reader

_END = b"\xff\xd9"  # of a JPEG, and of JPEG 2000
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # not a stuffed byte, a restart or padding
_SCAN, _FRAMES = 0xDA, (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
# Arbitrary coded data, and more of it after each of the restart markers that may be due.
_NOISE = bytes(range(0x55, 0xFF, 3)) * 8
_FILLER = _NOISE + b"".join(bytes([0xFF, 0xD0 + number]) + _NOISE for number in range(8))
_BLANK_END = bytes(64)  # what an unfinished download leaves in a file of the full size


def repaired(reader: Reader) -> bytes | None:
    """The file's bytes with its end restored, or None. Decoding may still find pixels missing."""
    head = reader.content.read_at(0, 16)
    if head.startswith(b"\xff\xd8"):
        return _repaired_jpeg(_read_all(reader), reader)
    if head.startswith(b"\x89PNG"):
        return _repaired_png(_read_all(reader), reader)
    if head[8:12] == b"WEBP":
        return _repaired_webp(_read_all(reader), reader)
    if head[4:8] == b"jP  ":
        return _repaired_jp2(reader)
    return None


def jpeg_ends_early(reader: Reader) -> bool:
    """Whether a JPEG's end marker comes before its last pixels, which a decoder leaves grey."""
    data = _read_all(reader)
    ends = [start for kind, start, _ in _segments(data, reader) if kind == _END[1]]
    return bool(ends) and _lacks_pixels(data[: ends[0]], reader)


def _read_all(reader: Reader) -> bytes:
    reader.seek(0)
    return reader.read()


def _repaired_jpeg(data: bytes, reader: Reader) -> bytes | None:
    data = (data.rstrip(b"\0") if data.endswith(_BLANK_END) else data).removesuffix(b"\xff")
    unsent: set[tuple[int, int]] = set()  # (component, coefficient) whose last bit is in no scan
    for kind, _, fields in _segments(data, reader):
        if kind == _END[1]:
            return None
        if kind in _FRAMES:
            unsent = {(component, index) for component in fields[6::3] for index in range(64)}
        elif kind == _SCAN and len(fields) >= 6 and fields[-1] & 15 == 0:
            band = range(fields[-3], fields[-2] + 1)
            unsent -= {(component, index) for component in fields[1:-3:2] for index in band}
    return None if unsent or _lacks_pixels(data, reader) else data + _END


def _segments(data: bytes, reader: Reader) -> Iterator[tuple[int, int, bytes]]:
    """Yield the kind, offset and fields of each marker of a JPEG, up to its end marker."""
    position = 0
    while marker := _MARKER.search(data, position):
        reader.check_time()
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        yield marker[0][1], marker.start(), data[marker.end() + 2 : position]
        if marker[0] == _END:
            return


def _lacks_pixels(data: bytes, reader: Reader) -> bool:
    """Whether a JPEG lacks pixels: only then does data added to its end change the picture."""
    from PIL.JpegImagePlugin import JpegImageFile

    digests = set()
    for ending in (_END, _FILLER + _END):
        trial = Reader(Content(reader.content.name, io.BytesIO(data + ending)))
        with trial.decoding():
            digests.add(hashlib.sha1(JpegImageFile(trial.file).tobytes()).digest())
    return len(digests) > 1


def _repaired_jp2(reader: Reader) -> bytes | None:
    for stream in Box.whole(reader.file).find(b"jp2c"):
        start = stream.start - 8
        missing = start + int.from_bytes(reader.content.read_at(start, 4)) - reader.content.size
        if 0 < missing <= len(_END):
            return _read_all(reader) + _END[-missing:]
    return None


def _repaired_png(data: bytes, reader: Reader) -> bytes | None:
    position, has_pixels = 8, False
    while position + 8 <= len(data):
        reader.check_time()
        size, kind = struct.unpack_from(">I4s", data, position)
        if position + 12 + size > len(data):
            if not has_pixels or kind in (b"IDAT", b"fdAT"):
                return None
            if kind == b"eXIf":
                _warn_of_lost_tags(reader)
            return data[:position] + struct.pack(">I4sI", 0, b"IEND", zlib.crc32(b"IEND"))
        position, has_pixels = position + 12 + size, has_pixels or kind == b"IDAT"
    return None


def _repaired_webp(data: bytes, reader: Reader) -> bytes | None:
    if 8 + int.from_bytes(data[4:8], "little") <= len(data):
        return None
    position, kind = 12, b""
    while position + 8 <= len(data):
        reader.check_time()
        kind, size = struct.unpack_from("<4sI", data, position)
        if position + 8 + size > len(data):
            break
        position += 8 + size + size % 2
    is_extended = data[12:16] == b"VP8X" and len(data) > 20
    flags = data[20] if is_extended else 0
    is_cut_in_pixels = position + 8 <= len(data) and kind not in (b"EXIF", b"XMP ")
    if is_cut_in_pixels or (flags & 0x02 and kind not in (b"EXIF", b"XMP ")):  # or between frames
        return None
    if flags & 0x08 and b"EXIF" not in data[:position]:
        _warn_of_lost_tags(reader)
    return b"RIFF" + struct.pack("<I", position - 8) + data[8:position].ljust(position - 8, b"\0")


def _warn_of_lost_tags(reader: Reader) -> None:
    warn_of_damage(reader.content.name, "is cut off in its EXIF tags, so it may not be upright")
