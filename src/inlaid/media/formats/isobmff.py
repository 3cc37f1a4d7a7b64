"""Reads the boxes of MP4, HEIF, AVIF and JPEG 2000 files (the ISO base media file format)."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

Crop = tuple[int, int, int, int]  # left, top, right, bottom

UNBOUNDED = 1 << 65  # an offset beyond any that a file can state
_LARGEST_READ = 16 << 20  # a box of metadata is far smaller
_PICTURE_ITEMS = (b"av01", b"hvc1", b"avc1", b"jpeg", b"grid", b"iovl", b"iden")
_SAMPLE_ENTRY_BYTES = 78  # the fixed fields of a video track's entry, before its boxes


@dataclass(frozen=True)
class Box:
    file: IO[bytes]
    kind: bytes
    start: int  # of its contents
    end: int

    @classmethod
    def whole(cls, file: IO[bytes]) -> "Box":
        return cls(file, b"", 0, file.seek(0, io.SEEK_END))

    def read(self) -> bytes:
        self.file.seek(self.start)
        return self.file.read(min(self.end - self.start, _LARGEST_READ))

    def children(self, skip: int = 0) -> Iterator["Box"]:
        """The boxes inside this box, after `skip` bytes of fields and up to a malformed box."""
        position = self.start + skip
        while position + 8 <= self.end:
            self.file.seek(position)
            size, kind, long_size = struct.unpack(">I4sQ", self.file.read(16).ljust(16, b"\0"))
            header, size = (16, long_size) if size == 1 else (8, size or self.end - position)
            if size < header:
                return
            yield Box(self.file, kind, position + header, min(position + size, self.end))
            position += size

    def find(self, *path: bytes) -> Iterator["Box"]:
        """The boxes at `path`, a list of box types that leads down from this box."""
        for child in self.children(4 if self.kind == b"meta" else 0):  # it has a version first
            if child.kind == path[0]:
                yield from child.find(*path[1:]) if path[1:] else [child]


@dataclass
class Collection:
    """The items of a HEIF or AVIF file."""

    properties: list[tuple[bytes, bytes]] = field(default_factory=list)  # of the primary item
    pictures: int = 1  # not counting tiles, thumbnails, depth maps, gain maps or alternatives

    @classmethod
    def read(cls, root: Box) -> "Collection":
        for meta in root.find(b"meta"):
            for box in meta.find(b"pitm"):
                primary = int.from_bytes(box.read()[4:8])
                return cls(list(_properties(meta, primary)), len(_pictures(meta) | {primary}))
        return cls()


def clean_aperture(clap: bytes, size: tuple[int, int]) -> Crop | None:
    """The part of a picture of `size` that a `clap` box shows; None if it does not lie inside."""
    numbers = struct.unpack(">4IiIiI", clap[:32].ljust(32, b"\0"))
    if not all(numbers[1::2]):
        return None
    width, height, across, down = (n / d for n, d in zip(numbers[::2], numbers[1::2], strict=True))
    left, top = int((size[0] - width) / 2 + across), int((size[1] - height) / 2 + down)
    return inside((left, top, left + round(width), top + round(height)), size)


def inside(crop: Crop, size: tuple[int, int]) -> Crop | None:
    """Return `crop` if it lies within a picture of `size`, and otherwise None."""
    left, top, right, bottom = crop
    return crop if 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1] else None


def track_aperture(root: Box, track_id: int, size: tuple[int, int]) -> Crop | None:
    """The crop that an MP4 track's `clap` box states, if it has such a box."""
    for track in root.find(b"moov", b"trak"):
        header = b"".join(box.read() for box in track.find(b"tkhd"))
        if int.from_bytes(header[20:24] if header[:1] == b"\1" else header[12:16]) != track_id:
            continue
        for descriptions in track.find(b"mdia", b"minf", b"stbl", b"stsd"):
            for entry in descriptions.children(8):
                for box in entry.children(_SAMPLE_ENTRY_BYTES):
                    if box.kind == b"clap":
                        return clean_aperture(box.read(), size)
    return None


def _properties(meta: Box, item: int) -> Iterator[tuple[bytes, bytes]]:
    """The type and contents of each property box of an item."""
    listed = [box for shelf in meta.find(b"iprp", b"ipco") for box in shelf.children()]
    for box in meta.find(b"iprp", b"ipma"):
        fields = io.BytesIO(box.read())
        version, flags, count = struct.unpack(">B2xBI", fields.read(8))
        width = 2 if flags & 1 else 1
        for _ in range(count):
            owner, links = struct.unpack(
                ">IB" if version else ">HB", fields.read(5 if version else 3)
            )
            for _ in range(links):
                number = int.from_bytes(fields.read(width)) % (1 << 8 * width - 1)  # from 1
                if owner == item and 0 < number <= len(listed):
                    yield listed[number - 1].kind, listed[number - 1].read()


def _pictures(meta: Box) -> set[int]:
    """The ids of the items that are pictures in their own right."""
    items = set()
    for table in meta.find(b"iinf"):
        for entry in table.children(8 if table.read()[:1] != b"\0" else 6):
            fields = entry.read()
            layout = ">3xBI2x4s" if fields[:1] == b"\3" else ">3xBH2x4s"
            is_hidden, item, kind = struct.unpack_from(layout, fields)
            if kind in _PICTURE_ITEMS and not is_hidden & 1:
                items.add(item)
    for table in meta.find(b"iref"):
        code = "H" if table.read()[:1] == b"\0" else "I"
        for link in table.children(4):
            fields = link.read()
            source, count = struct.unpack_from(f">{code}H", fields)
            if link.kind in (b"thmb", b"auxl"):
                items.discard(source)
            elif link.kind == b"dimg":  # what a derived picture is made of
                items -= set(struct.unpack_from(f">{code}H{count}{code}", fields)[2:])
    for group in meta.find(b"grpl", b"altr"):
        items -= {item for (item,) in struct.iter_unpack(">I", group.read()[16:])}
    return items
