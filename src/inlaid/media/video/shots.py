"""Divides a video into shots by looking at every frame, so that no brief scene is missed."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from inlaid.media.video.clip import Clip

THUMBNAIL = 96, 54
CHANGED_LEVELS = 16  # A pixel has changed if one of its channels moved by more.
# Shares of the pixels: new words on a slide; a camera that has turned away; another scene.
SMALL, LARGE, TOTAL = 0.005, 0.25, 0.5
# Even without a cut, a change of each of those sizes ends a shot that is this many seconds old.
AFTER_SMALL, AFTER_LARGE, AFTER_TOTAL = 10, 2, 0.25
MOTION_FRAMES, OVER_MOTION = 12, 3  # A cut stands out by this much from the frames before it.


def shots(clip: Clip, frames: range) -> list[range]:
    """The frames of each shot among `frames`."""
    return [range(a, b) for a, b in pairwise([*_starts(clip, frames), frames.stop])]


def _starts(clip: Clip, frames: range) -> Iterator[int]:
    steps = deque([0.0, 0.0], MOTION_FRAMES)
    with closing(clip.thumbnails(frames, THUMBNAIL)) as thumbnails:
        first = before = next(thumbnails)
        yield (start := frames[0])
        for index, now in zip(frames[1:], thumbnails, strict=True):
            step, drift = _changed(before, now), _changed(first, now)
            age = clip.times[index] - clip.times[start]
            # The largest step may be the cut before this one.
            if (
                step > max(SMALL, OVER_MOTION * sorted(steps)[-2])
                or (step > TOTAL and age >= AFTER_TOTAL)
                or (drift > LARGE and age >= AFTER_LARGE)
                or (drift > SMALL and age >= AFTER_SMALL)
            ):
                first = now
                yield (start := index)
            before = now
            steps.append(step)


def _changed(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> float:
    moved = np.maximum(one, other) - np.minimum(one, other) > CHANGED_LEVELS
    return float((moved[..., 0] | moved[..., 1] | moved[..., 2]).mean())
