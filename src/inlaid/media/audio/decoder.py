"""Decodes a file's sound to blocks of samples at the file's own rate."""

from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from inlaid.errors import InputError
from inlaid.media import limits
from inlaid.media.audio.downmix import as_floats
from inlaid.media.audio.sync import TOLERANCE, Block, Clock, Stamped
from inlaid.media.audio.tracks import Track, require_track, sound_tracks, warn_of_choice
from inlaid.media.container import (
    check_whole,
    open_container,
    packets,
    recording_at,
    warn_of_truncation,
)
from inlaid.media.errors import damaged, input_error, warn, warn_of_damage
from inlaid.media.formats.byte_range import ByteRange
from inlaid.media.formats.ogg import ogg_link
from inlaid.media.formats.stated_size import mp3_states_length
from inlaid.media.image.opener import is_image, open_image
from inlaid.media.source import Reader

_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
# These store timestamps. For the others FFmpeg makes them up, and counting samples is more exact.
_TIMED = {"asf", "avi", "flac", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "nut", "ogg"}
_GAPLESS = {"flac", "ogg"}  # a gap in these is a damaged stretch that FFmpeg passed over
_MOST_PRIMING_SECONDS = 0.5
_SILENT = 2e-4  # of full scale: a few steps of 16 bits
_MOST_TRACKS_TRIED = 8


def decode_sound(reader: Reader, number: int | None = None) -> Generator[Block]:
    """Decode sound track `number`, or by default the track that a player would take."""
    name = reader.content.name
    if is_image(reader.content):
        with open_image(reader):  # This raises its own error if it only begins like one.
            raise input_error(name, "is an image, not audio", "pass it as Image")
    clock, start = Clock(reader), 0
    while start < reader.content.size:
        part = ogg_link(reader, start) or recording_at(reader.content, start)
        try:
            yield from _decode_part(reader, part, number, clock)
        except InputError:
            if not start:
                raise
            reader.check_time()
            warn(name, "a recording joined on to the first cannot be read", "export it again")
        start = part.end + part.trailer


def _decode_part(
    reader: Reader, part: ByteRange, number: int | None, clock: Clock
) -> Iterator[Block]:
    name = reader.content.name
    with open_container(reader, "audio", part) as container:
        tracks = sound_tracks(container)
        track = require_track(name, tracks, number)
        if number is not None or len(tracks) == 1:
            yield from _decode_track(reader, part, container, track, clock)
            return
    usable = [other for other in tracks if other.is_supported][:_MOST_TRACKS_TRIED]
    track = next((other for other in usable if _has_sound(reader, part, other)), track)
    warn_of_choice(name, tracks, track)
    yield from _decode_part(reader, part, track.number, clock)


def _has_sound(reader: Reader, part: ByteRange, track: Track) -> bool:
    """Whether a track is ever audible. Decoding stops at the first sound."""
    with open_container(reader, "audio", part) as container:
        blocks = _Decoder(reader, container, container.streams.audio[track.number - 1]).blocks()
        return any(
            samples.size and abs(as_floats(samples)).max() > _SILENT for _, _, samples in blocks
        )


def _decode_track(
    reader: Reader, part: ByteRange, container: InputContainer, track: Track, clock: Clock
) -> Iterator[Block]:
    content, kind = reader.content, _kind(container)
    stream = container.streams.audio[track.number - 1]
    decoder, began, gaps = _Decoder(reader, container, stream), clock.now, clock.inner_gaps
    warn_of_truncation(content.name, part)
    try:
        yield from clock.place(decoder.blocks())
    finally:  # also for a caller who wants only the beginning
        lost = decoder.lost + (clock.inner_gaps - gaps) * (kind in _GAPLESS)
        if lost and decoder.has_decoded:
            loss = f"is damaged, and {lost:.2f} s of its sound were replaced by silence"
            warn_of_damage(content.name, loss)
    if not decoder.has_decoded:
        raise damaged(content.name, "no samples decode")
    if kind == "flac" or (kind == "mp3" and mp3_states_length(content)):  # in samples, not bytes
        present, stated = clock.now - began, float((stream.duration or 0) * (stream.time_base or 0))
        if kind == "flac":
            check_whole(content.name, round(present * stream.rate), stream.duration or 0, "samples")
        if stated - present > (2 * TOLERANCE if kind == "mp3" else 1e-3):
            loss = f"is truncated or damaged, and has only {present:.2f} of its {stated:.2f} s"
            warn_of_damage(content.name, loss)


def _kind(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


class _Decoder:
    """Decodes one track. A damaged packet becomes silence, so later sound keeps its time."""

    def __init__(self, reader: Reader, container: InputContainer, stream: av.AudioStream) -> None:
        self.lost = 0.0  # seconds
        self.has_decoded = False
        self._reader, self._container, self._stream = reader, container, stream

    def blocks(self) -> Iterator[Stamped]:
        stream, kind = self._stream, _kind(self._container)
        tick = float(stream.time_base or 0) if kind in _TIMED else 0
        rate, failed = stream.rate, []
        first: av.Packet[Any] = next(self._container.demux())
        origin = _origin(self._container, first)
        own = [first] if first.stream_index == stream.index and first.size else []
        for packet in chain(own, packets(self._container, stream, self._reader), [None]):
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                if packet:
                    seconds = float((packet.duration or 0) * packet.time_base)
                    failed.append(min(max(seconds, 0), 1.0))
                continue
            # Tags at the end of an MP3 reach the decoder as a packet, and are no loss.
            if failed and (frames or (packet is None and (kind != "mp3" or len(failed) > 1))):
                self.lost += sum(failed)
                if rate and (frames or self.has_decoded):
                    for seconds in filter(None, failed):
                        yield Stamped(None, rate, np.zeros((1, round(seconds * rate)), np.float32))
                failed = []
            for frame in frames:
                rate = frame.sample_rate
                limits.check_sample_rate(self._reader.content.name, rate)
                self.has_decoded = True
                time = frame.pts * tick - origin if tick and frame.pts is not None else None
                yield Stamped(time, rate, _samples(frame))


def _origin(container: InputContainer, first: "av.Packet[Any]") -> float:
    """The timestamp, in seconds, that a player shows as zero: the earliest track's start."""
    origin = (container.start_time or 0) / av.time_base
    is_art = Disposition.attached_pic in first.stream.disposition
    # FFmpeg leaves out a picture that has only a few frames before the sound begins.
    if first.stream.type == "video" and first.pts is not None and first.pts >= 0 and not is_art:
        origin = min(origin, float(first.pts * first.time_base))
    # Just before zero lies only the encoder's priming, which is not played.
    return 0 if -_MOST_PRIMING_SECONDS < origin < 0 else origin


def _samples(frame: av.AudioFrame) -> NDArray[Any]:
    """A frame's samples as [channels, time]. `frame.to_ndarray` lacks 64-bit integers."""
    dtype = _SAMPLE_TYPES[frame.format.packed.name]
    planes = cast(tuple[bytes, ...], frame.planes)  # buffers, which the stubs do not say
    count = frame.samples * frame.layout.nb_channels // len(planes)
    samples = np.array([np.frombuffer(plane, dtype, count) for plane in planes])
    return samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
