"""Reads a video file as a clip, with FFmpeg.

To reach a frame, packets are passed over undecoded up to the keyframe before it. That costs no more
than reading the timeline did and, unlike a seek, lands exactly in every container.
"""

import errno
import heapq
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import IO, cast

import av
import numpy as np
from av.codec.context import ThreadType
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from inlaid.errors import InputError
from inlaid.media import budget, limits, peak_memory
from inlaid.media.container import (
    NO_PROTOCOLS,
    decoder_options,
    open_container,
    packets,
    picture_track,
    recording_at,
    warn_of_truncation,
)
from inlaid.media.errors import damaged, input_error, warn_of_damage
from inlaid.media.formats import matroska
from inlaid.media.formats.isobmff import Box, Crop, inside, track_aperture
from inlaid.media.source import Content, Reader
from inlaid.media.video.clip import Clip, Frame
from inlaid.media.video.display import as_displayed, displayed_width
from inlaid.media.video.timeline import read_timeline

_DECODER_THREADS = 4
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop WebM's alpha

_Decoded = tuple[int, av.VideoFrame]  # with its index into `times`


@dataclass
class _Failures:
    """What the decoder has reported during one call for frames."""

    has_error: bool = False
    oversized: int = 0  # packets


class FFmpegClip(Clip):
    def __init__(self, content: Content) -> None:
        budget.claim(0, is_video=True)
        self._content, reader = content, Reader(content)
        with _open_track(reader) as (container, track):
            self._pixel_aspect = float(track.sample_aspect_ratio or 1)
            self._size = track.width, track.height
            self._crop = _stated_crop(Reader(content).file, track)
            with reader.paused():
                self._admit(*self._size, track.format)
            self._timeline = read_timeline(track, packets(container, track, reader), content.name)
        warn_of_truncation(content.name, recording_at(content))
        super().__init__(self._timeline.times, self._timeline.duration)

    def _admit(self, width: int, height: int, layout: av.VideoFormat | None) -> None:
        """Check a frame's size, as stored and as shown, and claim the memory for it."""
        width = max(width, displayed_width(width, self._pixel_aspect))
        limits.check_pixels(self._content.name, width, height, limits.FRAME_PIXELS)
        budget.claim(
            peak_memory.of_video(width, height, layout.padded_bits_per_pixel if layout else 0),
            is_video=True,
        )

    def thumbnails(self, frames: range, size: tuple[int, int]) -> Generator[NDArray[np.uint8]]:
        reader, scaler = Reader(self._content), VideoReformatter()
        selected = self._select(deque(frames), reader, _Failures())
        with closing(selected), reader.decoding():
            for _, decoded in selected:
                small = scaler.reformat(decoded, *size, "rgb24", interpolation=Interpolation.AREA)
                yield small.to_ndarray().astype(np.uint8)

    def _frames(self, indices: list[int]) -> Generator[Frame]:
        reader, failures, has_warned = Reader(self._content), _Failures(), False
        with closing(self._select(deque(indices), reader, failures)) as selected, reader.decoding():
            for asked, (index, decoded) in zip(indices, selected, strict=True):
                # Without an error, one missing frame is a hidden one or a second field. In decode
                # order, an error shifts the frames after it instead of leaving a gap.
                is_missing = abs(index - asked) > (0 if failures.has_error else 1)
                is_missing |= failures.has_error and self._timeline.in_decode_order
                if (is_missing or decoded.is_corrupt) and not has_warned:
                    loss = f"is damaged at {self.times[asked]:.1f} s, so some frames are replaced"
                    warn_of_damage(self._content.name, loss)
                    has_warned = True
                crop = self._crop if (decoded.width, decoded.height) == self._size else None
                image = as_displayed(decoded, self._pixel_aspect, crop)
                reader.check_time()
                with reader.paused():
                    yield Frame(float(self.times[index]), image)

    def _select(
        self, wanted: deque[int], reader: Reader, failures: _Failures
    ) -> Generator[_Decoded]:
        """Yield for each wanted index the next good frame, or else the last good frame."""
        # Only a damaged end needs more than one pass. Those go on one thread, since an error
        # takes the frames in flight on others with it, and start ever further back.
        threads, earlier = _DECODER_THREADS, 0
        while wanted:
            latest, last_good = None, -1
            for latest in self._decode(reader, wanted, earlier, threads, failures):
                # One oversized frame between good ones has only a damaged header.
                is_long_gap = wanted[0] < latest[0] and latest[0] - last_good > 2
                if failures.oversized > 1 or (failures.oversized and is_long_gap):
                    raise _too_large(self._content.name)
                last_good = latest[0]
                while wanted and wanted[0] <= latest[0]:
                    wanted.popleft()
                    yield latest
                if not wanted:
                    return
            entry = self._timeline.entry_before(wanted[0], earlier)
            if threads > 1:
                threads = 1
            elif failures.oversized:
                raise _too_large(self._content.name)
            elif latest and latest[0] >= self._timeline.entry_frames[entry]:
                yield from repeat(latest, len(wanted))
                return
            elif entry > 0:
                earlier = 2 * earlier + 1
            else:
                raise damaged(self._content.name, "no frame decodes")

    def _decode(
        self, reader: Reader, wanted: deque[int], earlier: int, threads: int, failures: _Failures
    ) -> Iterator[_Decoded]:
        """Yield good frames in order, skipping packets that the next wanted frame does not need."""
        timeline, size = self._timeline, self._size
        with _open_track(reader) as (container, track):
            decoder = _decoder_for(track, threads)
            in_flight: list[int] = []  # a heap of the indices that have yet to come out
            resume_at = 0  # the first packet is always decoded: it may carry a palette or headers
            for number, packet in enumerate(chain(packets(container, track, reader), [None])):
                if packet is not None:
                    if number < resume_at:
                        continue
                    packet.pts, packet.dts = int(timeline.frame_of_packet[number]), None
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError as error:
                    frames, failures.has_error = [], True
                    failures.oversized += _is_size_error(error, decoder)
                else:
                    if timeline.in_decode_order and packet is not None:
                        heapq.heappush(in_flight, int(timeline.frame_of_packet[number]))
                for frame in frames:
                    if size != (size := (frame.width, frame.height)):
                        with reader.paused():
                            self._admit(*size, frame.format)
                    index = heapq.heappop(in_flight) if in_flight else frame.pts
                    if index is not None and index < len(self.times):
                        yield index, frame
                resume_at = int(timeline.entry_packets[timeline.entry_before(wanted[0], earlier)])
                if resume_at > number + 1:
                    decoder.flush_buffers()
                    in_flight.clear()


@contextmanager
def _open_track(reader: Reader) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    name = reader.content.name
    reader.seek(0)
    with open_container(reader, "video") as container:
        track = picture_track(container)
        if track is None:
            raise input_error(name, "has no picture track", "pass it as Audio")
        if track.codec_context is None:
            raise input_error(name, "its picture has an unsupported codec", "convert it to H.264")
        size = (track.width, track.height) if track.width else _header_size(reader.content, track)
        limits.check_pixels(name, *size, limits.FRAME_PIXELS)
        yield container, track


def _header_size(content: Content, track: av.VideoStream) -> tuple[int, int]:
    """A track's size, read without decoders. FFmpeg erases a size that its decoder refuses."""
    options = {"codec_whitelist": "none", **NO_PROTOCOLS}
    with (
        suppress(av.FFmpegError),
        av.open(
            Reader(content),
            "r",
            track.container.format.name.split(",")[0],
            options=options,
            metadata_errors="replace",
        ) as container,
    ):
        for other in container.streams.video:
            if other.index == track.index:
                return other.width, other.height
    return 0, 0


def _stated_crop(file: IO[bytes], track: av.VideoStream) -> Crop | None:
    """The crop that the container states. FFmpeg's decoders apply only the stream's own."""
    formats, size = track.container.format.name.split(","), (track.width, track.height)
    if "mp4" in formats:
        return track_aperture(Box.whole(file), track.id, size)
    if "matroska" in formats:
        position = [other.index for other in track.container.streams.video].index(track.index)
        for left, top, right, bottom in islice(matroska.pixel_crops(file), position, None):
            return inside((left, top, size[0] - right, size[1] - bottom), size)
    return None


def _decoder_for(track: av.VideoStream, threads: int) -> av.VideoCodecContext:
    decoder = track.codec_context
    has_alpha = any(
        (key.lower(), value) == ("alpha_mode", "1") for key, value in track.metadata.items()
    )
    if has_alpha and (name := _ALPHA_DECODERS.get(decoder.name)) in av.codecs_available:
        stated, decoder = decoder, cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
        decoder.color_primaries, decoder.color_trc = stated.color_primaries, stated.color_trc
    decoder.options = decoder_options()
    decoder.thread_type, decoder.thread_count = ThreadType.AUTO, threads
    return decoder


def _is_size_error(error: av.FFmpegError, decoder: av.VideoCodecContext) -> bool:
    """Whether a decoder failed at `max_pixels`. Some keep the size; others erase it with EINVAL."""
    width = -(-decoder.width // 64) * 64  # as FFmpeg pads it for this test
    return width * decoder.height > limits.FRAME_PIXELS if width else error.errno == errno.EINVAL


def _too_large(name: str) -> InputError:
    cause = f"has frames over the limit of {limits.FRAME_PIXELS:,} pixels"
    return input_error(name, cause, "scale it down")
