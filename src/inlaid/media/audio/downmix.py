"""Mixes channels to mono by their mean, first inverting a channel that would cancel another."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

# Phase is judged on stretches of a second, and on each of their frames.
FRAMES = 10
MOST_CHANNELS_JUDGED = 64  # every pair is compared
MOST_STRETCH_SAMPLES = 1 << 22  # of all channels together
# The power of two channels' sum over the sum of their powers is 2 if they are equal, 1 if they are
# unrelated and 0 if they cancel. Spaced microphones dip for a vowel, so a frame must dip further.
STRETCH_CANCELS, FRAME_CANCELS = 0.25, 0.02
FADE_SAMPLES = 64  # a channel's sign changes over these, so as not to click


def mix_down(blocks: Iterable[NDArray[Any]], rate: int) -> Iterator[Samples]:
    """Mix `[channels, time]` blocks of any type. FFmpeg's own downmix drops some channels."""
    for (_, channels), alike in groupby(blocks, key=lambda block: (block.dtype, len(block))):
        frame = max(1, min(rate, MOST_STRETCH_SAMPLES // channels) // FRAMES)
        last = np.ones(channels, np.float32)
        for stretch in regrouped(alike, FRAMES * frame):
            samples = as_floats(stretch)
            if 1 < channels <= MOST_CHANNELS_JUDGED:
                # Under a frame is too little to judge by.
                signs = _signs(samples, frame) if samples.shape[1] >= frame else last[None]
                if min(signs.min(), last.min()) < 0:
                    samples *= _gains(last, signs, frame)[:, : samples.shape[1]]
                last = signs[-1]
            yield np.add.reduce(samples) / np.float32(channels)


def regrouped(blocks: Iterable[NDArray[Any]], length: int) -> Iterator[NDArray[Any]]:
    """Recut blocks into pieces of `length` on the last axis. The last piece may be shorter."""
    held: list[NDArray[Any]] = []
    count = 0
    for block in blocks:
        held.append(block)
        count += block.shape[-1]
        if count >= length:
            joined, whole = np.concatenate(held, axis=-1), count - count % length
            yield from (joined[..., start : start + length] for start in range(0, whole, length))
            held, count = [joined[..., whole:]], count - whole
    if count:
        yield np.concatenate(held, axis=-1)


def as_floats(stored: NDArray[Any]) -> Samples:
    """Copy samples to finite floats, with full scale at ±1."""
    samples = stored.astype(np.float32, order="C")
    if stored.dtype.kind == "f":
        if not np.isfinite(samples).all():
            np.nan_to_num(samples, copy=False, posinf=1, neginf=-1)
        return samples.clip(-1e6, 1e6, out=samples)  # so that no sum of squares overflows
    samples /= 1 << (8 * stored.dtype.itemsize - 1)
    return samples - 1 if stored.dtype.kind == "u" else samples


def _signs(samples: Samples, frame: int) -> Samples:
    """The sign of each `[frame, channel]`: -1 where a channel would cancel an earlier one."""
    centred = samples - samples.mean(axis=1, keepdims=True)
    if short := -samples.shape[1] % frame:
        centred = np.pad(centred, [(0, 0), (0, short)])
    frames = centred.reshape(len(samples), -1, frame)
    products = np.einsum("ift,jft->fij", frames, frames)
    left, left_in_all = _left_of_pairs(products), _left_of_pairs(products.sum(0, keepdims=True))
    opposed = (left < FRAME_CANCELS) | ((left_in_all < STRETCH_CANCELS) & (left <= 1))
    signs = np.ones(products.shape[:2], np.float32)
    for channel in range(1, len(samples)):
        numbers = np.flatnonzero(opposed[:, channel, :channel].any(axis=1))
        earlier = opposed[numbers, channel, :channel].argmax(axis=1)
        signs[numbers, channel] = -signs[numbers, earlier]
    return signs


def _left_of_pairs(products: Samples) -> Samples:
    """The share of each pair's power that is left in its sum: `[frames, channels, channels]`."""
    powers = np.diagonal(products, axis1=1, axis2=2)
    shares = 1 + 2 * products / (powers[:, :, None] + powers[:, None, :] + 1e-20)
    return shares.astype(np.float32, copy=False)


def _gains(last: Samples, signs: Samples, frame: int) -> Samples:
    """The gain of each `[channel, sample]`: its frame's sign, faded in from the frame before."""
    before = np.vstack([last, signs[:-1]]).T[..., None]
    fade = np.minimum(np.arange(frame, dtype=np.float32) / FADE_SAMPLES, 1)
    gains: Samples = before + (signs.T[..., None] - before) * fade
    return gains.reshape(len(last), -1)
