"""Blocks of samples of any type, rate and channel count to mono float32 at one rate."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from inlaid.media import limits
from inlaid.media.soundtrack import Block

Samples = NDArray[np.float32]

GATHERED_SAMPLES = 1 << 14


def to_mono(blocks: Iterable[Block], target_rate: int, name: str) -> Iterator[Samples]:
    """Pieces of about a second, within ±1. The source's rate may change along the way."""
    seconds = 0.0
    for rate, run in groupby(blocks, key=itemgetter(0)):
        limits.check_sample_rate(name, rate)
        pieces = _by_seconds(map(_mix_down, _gathered(samples for _, samples in run)), rate)
        for piece in pieces if rate == target_rate else _resample(pieces, rate, target_rate):
            seconds += len(piece) / target_rate
            limits.check_duration(name, seconds)
            yield piece.clip(-1, 1)


def _gathered(blocks: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """A codec's blocks are so short that the calls on them would cost more than the sums."""
    for _, alike in groupby(blocks, key=lambda block: (block.dtype, len(block))):
        held, size = [], 0
        for block in alike:
            held.append(block)
            if (size := size + block.size) >= GATHERED_SAMPLES:
                yield np.concatenate(held, axis=1)
                held, size = [], 0
        if held:
            yield np.concatenate(held, axis=1)


def _mix_down(samples: NDArray[Any]) -> Samples:
    """The plain mean: FFmpeg's own downmix weights channels by position, and drops some."""
    mono: Samples = np.add.reduce(samples, dtype=np.float32)  # `mean` costs twice as much a call.
    mono /= len(samples)
    if samples.dtype.kind == "f":
        return mono
    mono /= 1 << (8 * samples.dtype.itemsize - 1)
    return mono - 1 if samples.dtype.kind == "u" else mono


def _by_seconds(pieces: Iterable[Samples], rate: int) -> Iterator[Samples]:
    """Regroup into finite pieces of a second: few calls, and bounded however far they stretch."""
    held: list[Samples] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count >= rate:
            joined, whole = _join(held), count - count % rate
            yield from joined[:whole].reshape(-1, rate)
            held, count = [joined[whole:]], count - whole
    if count:
        yield _join(held)


def _join(pieces: list[Samples]) -> Samples:
    return np.nan_to_num(np.concatenate(pieces), copy=False, posinf=1, neginf=-1)


def _resample(pieces: Iterable[Samples], rate: int, target_rate: int) -> Iterator[Samples]:
    resampler = av.AudioResampler("flt", "mono", target_rate)
    for frame in chain((_as_frame(piece, rate) for piece in pieces), [None]):
        for resampled in resampler.resample(frame):
            yield np.asarray(resampled.to_ndarray()[0], np.float32)


def _as_frame(piece: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(piece[None], "flt", "mono")
    frame.sample_rate = rate
    return frame
