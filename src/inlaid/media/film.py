"""A clip that FFmpeg decodes.

To reach a frame, packets are passed over undecoded up to the keyframe before it. That costs no
more than reading the timeline did and, unlike a seek, lands exactly in every container.
"""

import heapq
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, repeat

import av
from av.codec.context import ThreadType
from av.container import InputContainer

from inlaid.media import footprint, limits
from inlaid.media.clip import Clip, Frame
from inlaid.media.container import decoder_options, open_container, packets, picture_track
from inlaid.media.content import Content, Reader, damaged
from inlaid.media.display import as_displayed
from inlaid.media.refusal import refusal
from inlaid.media.timeline import read_timeline

_DECODER_THREADS = 4

_Decoded = tuple[int, av.VideoFrame]  # with its index into `times`


class Film(Clip):
    def __init__(self, content: Content) -> None:
        footprint.claim_video()
        reader = Reader(content)
        with _open_track(reader) as (container, track):
            self._timeline = read_timeline(track, packets(container, track, reader), content.name)
            self._pixel_aspect = float(track.sample_aspect_ratio or 1)
            bits = track.format.padded_bits_per_pixel if track.format else 0
            size = track.width, track.height
        footprint.claim_video(*size, bits)
        super().__init__(self._timeline.times, self._timeline.duration)
        self._content = content

    def _frames(self, indices: list[int]) -> Generator[Frame]:
        reader = Reader(self._content)
        with closing(self._select(deque(indices), reader)) as selected, reader.decoding():
            for index, decoded in selected:
                frame = Frame(float(self.times[index]), as_displayed(decoded, self._pixel_aspect))
                with reader.paused():
                    yield frame

    def _select(self, wanted: deque[int], reader: Reader) -> Generator[_Decoded]:
        """For each wanted index the first good frame from there on, or else the last good one."""
        # Only a damaged end needs more than one pass. Those go on one thread, since an error
        # takes the frames in flight on others with it, and start ever further back.
        threads, earlier = _DECODER_THREADS, 0
        while wanted:
            latest = None
            for latest in self._decode(reader, wanted, earlier, threads):
                while wanted and wanted[0] <= latest[0]:
                    wanted.popleft()
                    yield latest
                if not wanted:
                    return
            entry = self._timeline.entry_before(wanted[0], earlier)
            if threads > 1:
                threads = 1
            elif latest and latest[0] >= self._timeline.entry_frames[entry]:
                yield from repeat(latest, len(wanted))
                return
            elif entry > 0:
                earlier = 2 * earlier + 1
            else:
                raise damaged(self._content.name, "no frame decodes")

    def _decode(
        self, reader: Reader, wanted: deque[int], earlier: int, threads: int
    ) -> Iterator[_Decoded]:
        """Good frames in order, leaving out stretches that the next wanted one does not need."""
        timeline = self._timeline
        with _open_track(reader) as (container, track):
            decoder = track.codec_context
            decoder.options = decoder_options()
            decoder.thread_type, decoder.thread_count = ThreadType.AUTO, threads
            in_flight: list[int] = []  # a heap of the indices that have yet to come out
            resume_at = 0  # the first packet is always decoded: it may carry a palette or headers
            for number, packet in enumerate(chain(packets(container, track, reader), [None])):
                if packet is not None:
                    if number < resume_at:
                        continue
                    packet.pts, packet.dts = int(timeline.frame_of_packet[number]), None
                with suppress(av.FFmpegError):
                    frames = decoder.decode(packet)
                    if timeline.in_decode_order and packet is not None:
                        heapq.heappush(in_flight, int(timeline.frame_of_packet[number]))
                    for frame in frames:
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
            raise refusal(name, "has no picture track", "pass it as Audio")
        if track.codec_context is None:
            raise refusal(name, "its picture has an unsupported codec", "convert it to H.264")
        limits.check_pixels(name, track.width, track.height, limits.FRAME_PIXELS)
        yield container, track
