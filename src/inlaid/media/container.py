"""Opens audio and video with FFmpeg, which is confined to the bytes of the input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from inlaid.media import limits
from inlaid.media.errors import damaged, reason, warn_of_damage
from inlaid.media.formats.byte_range import ByteRange, RangeReader
from inlaid.media.formats.pcm import pcm_range
from inlaid.media.formats.signatures import is_foreign, is_recording, unreadable
from inlaid.media.formats.stated_size import stated_size
from inlaid.media.source import Content, Reader

# Names no protocol, and nested demuxers inherit it: playlists and references can open nothing.
NO_PROTOCOLS = {"protocol_whitelist": "none"}
_LEAST_PRESENT = 0.9  # a recording that lost only its last moments is still of use

_S = TypeVar("_S", bound=Stream)


def decoder_options() -> dict[str, str]:
    """Options that hold a decoder to the frame limit, even if a stream outgrows its header."""
    return {"max_pixels": str(limits.FRAME_PIXELS)}


@contextmanager
def open_container(
    reader: Reader, wanted: str, part: ByteRange | None = None
) -> Iterator[InputContainer]:
    """Open the file, or one `part` of it. Any failure inside the block becomes an InputError.

    `wanted` names the expected kind of media, for messages.
    """
    content = reader.content
    if is_foreign(content):  # FFmpeg would play the JPEGs in a scanned PDF as a video
        raise unreadable(content, wanted)
    with reader.decoding():
        part = part or recording_at(content)
        if part.missing and not part.start:
            check_whole(content.name, content.size, stated_size(content) or 0, "bytes")
        try:
            container = av.open(
                RangeReader(reader, part),
                "r",
                options=decoder_options(),
                container_options=NO_PROTOCOLS,
                metadata_errors="replace",
                timeout=limits.DECODE_SECONDS,
            )
        except av.FFmpegError as error:
            evidence = reason(error) if is_recording(content) else None
            raise unreadable(content, wanted, evidence) from error
        with container:
            is_still = container.format.name.endswith("_pipe")  # FFmpeg's own image readers
            if is_still or not (container.streams.audio or container.streams.video):
                raise unreadable(content, wanted, "no tracks" if is_recording(content) else None)
            limits.check_duration(content.name, (container.duration or 0) / av.time_base)
            yield container


def check_whole(name: str, present: int, stated: int, unit: str) -> None:
    """Refuse a file that lacks much of the length that it states."""
    if present < _LEAST_PRESENT * stated:
        raise damaged(name, f"{present:,} of {stated:,} {unit}")


def recording_at(content: Content, start: int = 0) -> ByteRange:
    """The bytes of the recording that begins at `start`, and how many of them the file lacks."""
    if pcm := pcm_range(content, start):
        return pcm
    missing = 0 if start else (stated_size(content) or 0) - content.size
    return ByteRange(start, content.size, missing=max(missing, 0))


def warn_of_truncation(name: str, part: ByteRange) -> None:
    """Warn of a recording that lacks some bytes, but too few to be refused."""
    if part.missing > 1:  # one is a chunk's padding
        warn_of_damage(name, f"is truncated, and lacks at least {part.missing:,} bytes at its end")


def picture_track(container: InputContainer) -> av.VideoStream | None:
    """The video track that a player would show, not counting cover art."""
    tracks = [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
    return max(tracks, key=_preference, default=None)


def _preference(track: Stream) -> tuple[bool, bool]:
    return track.codec_context is not None, Disposition.default in track.disposition


def packets(container: InputContainer, track: _S, reader: Reader) -> Iterator["av.Packet[_S]"]:
    """Yield the track's packets in stored order, without PyAV's empty packet at the end."""
    for other in container.streams:
        if other.index != track.index:
            other.discard = Discard.all
    for packet in container.demux(track):
        reader.check_time()
        if packet.size:
            yield cast("av.Packet[_S]", packet)
