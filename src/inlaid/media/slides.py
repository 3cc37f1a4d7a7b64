"""A clip made of a caller's own frames."""

from collections.abc import Generator, Sequence

import numpy as np

from inlaid import cancellation
from inlaid.media import footprint, limits
from inlaid.media.arrays import as_array
from inlaid.media.clip import Clip, Frame
from inlaid.media.image import load_pixels
from inlaid.media.refusal import refusal


class Slides(Clip):
    def __init__(self, source: object, fps: float, name: str) -> None:
        frames = source if isinstance(source, Sequence) else as_array(source, name)
        if isinstance(frames, np.ndarray) and frames.ndim != 4:
            raise refusal(name, "is not shaped like a video", "pass [T, H, W, C] or a list")
        if not len(frames):
            raise refusal(name, "is empty", "pass at least one frame")
        limits.check_frames(name, len(frames))
        limits.check_duration(name, len(frames) / fps)
        footprint.claim_video()  # each frame raises the claim to its own size
        super().__init__(np.arange(len(frames)) / fps, len(frames) / fps)
        self._sources = frames

    def _frames(self, indices: list[int]) -> Generator[Frame]:
        for index in indices:
            cancellation.check()
            image = load_pixels(self._sources[index], f"video frame {index}")
            yield Frame(float(self.times[index]), image)
