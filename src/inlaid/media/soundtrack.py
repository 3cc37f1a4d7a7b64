"""Decoding a file's sound to blocks of samples at the file's own rate."""

from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from inlaid.media.container import check_whole, open_container, packets, sound_track
from inlaid.media.content import Reader, damaged
from inlaid.media.image_file import is_image, open_image
from inlaid.media.refusal import refusal

Block = tuple[int, NDArray[Any]]  # sample rate, [channels, time]

_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


def decode_sound(reader: Reader) -> Generator[Block]:
    name = reader.content.name
    if is_image(reader.content):
        with open_image(reader):  # unless it only begins like one, which this explains
            raise refusal(name, "is an image, not audio", "pass it as Image")
    with open_container(reader, "audio") as container:
        track = sound_track(container)
        if track is None:
            raise refusal(name, "has no sound track", "pass it as Video")
        if track.codec_context is None:
            raise refusal(name, "its sound has an unsupported codec", "convert it to WAV or FLAC")
        count = 0
        for rate, samples in _blocks(container, track, reader):
            count += samples.shape[1]
            yield rate, samples
        if not count:
            raise damaged(name, "no samples decode")
        if container.format.name == "flac":  # states its length in samples, not in bytes
            check_whole(name, count, track.duration or 0, "samples")


def _blocks(container: InputContainer, track: av.AudioStream, reader: Reader) -> Iterator[Block]:
    """A damaged packet becomes silence, so that what follows keeps its time."""
    rate = 0
    for packet in chain(packets(container, track, reader), [None]):
        try:
            frames = track.codec_context.decode(packet)
        except av.FFmpegError:
            if rate and packet and packet.duration:
                seconds = min(float(packet.duration * packet.time_base), 1.0)
                yield rate, np.zeros((1, round(max(seconds, 0) * rate)), np.float32)
            continue
        for frame in frames:
            rate = frame.sample_rate
            yield rate, _samples(frame)


def _samples(frame: av.AudioFrame) -> NDArray[Any]:
    """As `frame.to_ndarray`, which lacks 64-bit integers and leaves channels interleaved."""
    dtype = _SAMPLE_TYPES[frame.format.packed.name]
    planes = cast(tuple[bytes, ...], frame.planes)  # buffers, which the stubs do not say
    count = frame.samples * frame.layout.nb_channels // len(planes)
    samples = np.array([np.frombuffer(plane, dtype, count) for plane in planes])
    return samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
