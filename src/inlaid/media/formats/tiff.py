"""Tells which directories of a TIFF file are pages, previews or a camera's raw data."""

import re
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from PIL.ExifTags import Base as Tag

MOST_DIRECTORIES = 20_001  # Over the most pages that are read, with a thumbnail each.
_MOST_ENTRIES = 4096
_INTEGERS = {1: "B", 3: "H", 4: "I", 13: "I", 16: "Q", 18: "Q"}  # by field type
_REDUCED_OR_MASK = 0b101
_THUMBNAIL_SIDE = 256
_SENSOR_LAYOUTS = (32803, 34892)  # a colour filter array; linear raw
# Those of Kodak, Sony, Epson, Samsung, Nikon and Pentax.
_RAW_COMPRESSIONS = (262, 65000, 32767, 32769, 32770, 32772, 34713, 65535)
# Olympus, Panasonic, Fujifilm, Canon (CR3, CR2, CRW), Sigma, Minolta and Phase One. DNG, NEF, ARW,
# PEF and the rest begin as any TIFF does.
_RAW_SIGNATURES = re.compile(
    rb"IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|....ftypcrx |II\*\0....CR\x02|II....HEAPCCDR|FOVb|\0MRM"
    rb"|II\*\0....IIII",
    re.DOTALL,
)


@dataclass(frozen=True)
class Directory:
    offset: int
    tags: dict[int, int]  # the first value of each; 0 unless it is an integer
    link: int = 0  # where the offset of the next directory is stored
    following: int = 0  # that offset, or 0 after the last directory

    @property
    def size(self) -> tuple[int, int]:
        return self.tags.get(Tag.ImageWidth, 0), self.tags.get(Tag.ImageLength, 0)

    @property
    def is_raw(self) -> bool:
        return (
            Tag.DNGVersion in self.tags
            or Tag.CFARepeatPatternDim in self.tags
            or self.tags.get(Tag.PhotometricInterpretation) in _SENSOR_LAYOUTS
            or self.tags.get(Tag.Compression) in _RAW_COMPRESSIONS
        )

    def is_preview_of(self, other: "Directory") -> bool:
        """Whether this is marked as a preview, or looks like a thumbnail or level of `other`."""
        if self.tags.get(Tag.NewSubfileType, 0) & _REDUCED_OR_MASK:
            return True
        if self.tags.get(Tag.SubfileType) == 2:
            return True
        (width, height), scale = self.size, max(self.size) / max(other.size)
        is_alike = abs(width - scale * other.size[0]) + abs(height - scale * other.size[1]) <= 2
        is_thumbnail = max(self.size) <= _THUMBNAIL_SIDE and scale <= 1 / 4
        return is_alike and (is_thumbnail or (Tag.TileWidth in self.tags and scale < 0.51))


def has_raw_signature(head: bytes) -> bool:
    """Whether a file begins as a camera's raw format that is not a plain TIFF."""
    return _RAW_SIGNATURES.match(head) is not None


def is_raw(head: bytes, found: list[Directory]) -> bool:
    return has_raw_signature(head) or any(directory.is_raw for directory in found)


def directories(file: IO[bytes]) -> list[Directory]:
    """A TIFF's readable directories, each before its sub-directories. Empty for other files."""
    return list(islice(_walk(file), MOST_DIRECTORIES))


def pages(found: list[Directory]) -> list[Directory]:
    """The directories that are pages, as opposed to previews or masks."""
    pictures = [directory for directory in found if all(directory.size)]
    if not pictures:
        return []
    largest = max(pictures, key=lambda directory: directory.size[0] * directory.size[1])
    return [page for page in pictures if not page.is_preview_of(largest)] or [largest]


def header_for(head: bytes, first: Directory) -> bytes:
    """A TIFF header like the one in `head`, but whose first directory is `first`."""
    order, offset = _layout(head)
    return head[: struct.calcsize(order + offset)] + struct.pack(order + offset, first.offset)


def patches_for(head: bytes, page: Directory) -> tuple[tuple[int, bytes], ...]:
    """The bytes, by their offsets, that make `page` a file's first directory and its last."""
    return (0, header_for(head, page)), (page.link, bytes(struct.calcsize("".join(_layout(head)))))


def _layout(head: bytes) -> tuple[str, str]:
    """struct's codes for the byte order, and for an offset, which BigTIFF widens."""
    return "<" if head[:2] == b"II" else ">", "Q" if b"+" in head[2:4] else "I"


def _walk(file: IO[bytes]) -> Iterator[Directory]:
    file.seek(0)
    head = file.read(4)
    if head not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return
    order, offset = _layout(head)
    width = struct.calcsize(order + offset)
    entry = struct.Struct(f"{order}HH{offset}{width}s")

    def read(codes: str) -> tuple[int, ...]:
        size = struct.calcsize(order + codes)
        return struct.unpack(order + codes, file.read(size).ljust(size, b"\0"))

    end = file.seek(0, 2)
    file.seek(width)
    waiting, seen = deque(read(offset)), {0}
    while waiting:
        if (position := waiting.popleft()) in seen or position >= end:
            continue
        seen.add(position)
        file.seek(position)
        table = file.read(entry.size * min(*read("Q" if width == 8 else "H"), _MOST_ENTRIES))
        link, (following,) = file.tell(), read(offset)
        waiting.appendleft(following)
        tags = {}
        whole = table[: len(table) - len(table) % entry.size]
        for tag, kind, count, field in entry.iter_unpack(whole):
            tags[tag], codes = 0, _INTEGERS.get(kind, "") * min(count, 16)
            if codes and struct.calcsize(order + codes) <= width:
                values = struct.unpack_from(order + codes, field)
            elif codes and tag == Tag.SubIFDs:
                file.seek(min(*struct.unpack(order + offset, field), end))
                values = read(codes)
            else:
                continue
            tags[tag] = values[0]
            if tag == Tag.SubIFDs:
                waiting.extendleft(reversed(values))
        yield Directory(position, tags, link, following)
