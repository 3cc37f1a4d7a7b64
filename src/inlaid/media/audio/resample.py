"""Converts blocks of samples of any type, rate and channel count to mono float32 at one rate."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter

import av
import numpy as np

from inlaid import cancellation
from inlaid.media import limits
from inlaid.media.audio.downmix import Samples, mix_down, regrouped
from inlaid.media.audio.sync import Block


def to_mono(blocks: Iterable[Block], target_rate: int, name: str) -> Iterator[Samples]:
    """Yield pieces of about a second, within ±1. The source's rate may change along the way."""
    seconds = 0.0
    for rate, run in groupby(blocks, key=itemgetter(0)):
        limits.check_sample_rate(name, rate)
        pieces = regrouped(mix_down((samples for _, samples in run), rate), rate)
        for piece in pieces if rate == target_rate else _resample(pieces, rate, target_rate):
            cancellation.check()
            seconds += len(piece) / target_rate
            limits.check_duration(name, seconds)
            yield piece.clip(-1, 1)


def _resample(pieces: Iterable[Samples], rate: int, target_rate: int) -> Iterator[Samples]:
    resampler = av.AudioResampler("flt", "mono", target_rate)
    for frame in chain((_as_frame(piece, rate) for piece in pieces), [None]):
        for resampled in resampler.resample(frame):
            yield np.asarray(resampled.to_ndarray()[0], np.float32)


def _as_frame(piece: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(piece[None], "flt", "mono")
    frame.sample_rate = rate
    return frame
