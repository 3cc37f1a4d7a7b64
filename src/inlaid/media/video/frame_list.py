"""Reads a caller's list or array of frames as a clip."""

from collections.abc import Generator, Sequence

import numpy as np

from inlaid import cancellation
from inlaid.media import budget, limits
from inlaid.media.arrays import as_array
from inlaid.media.errors import input_error
from inlaid.media.image.load import load_with_alpha
from inlaid.media.source import Content, fetch, is_encoded
from inlaid.media.video.clip import Clip, Frame


class FrameList(Clip):
    def __init__(self, source: object, fps: float, name: str) -> None:
        frames = source if isinstance(source, Sequence) else as_array(source, name)
        if isinstance(frames, np.ndarray) and frames.ndim != 4:
            raise input_error(name, "is not shaped like a video", "pass [T, H, W, C] or a list")
        if not len(frames):
            raise input_error(name, "is empty", "pass at least one frame")
        limits.check_frames(name, len(frames))
        limits.check_duration(name, len(frames) / fps)
        budget.claim(0, is_video=True)  # each frame raises the claim to its own size
        super().__init__(np.arange(len(frames)) / fps, len(frames) / fps)
        self._sources = frames
        self._fetched: dict[int, Content] = {}  # a URL or a pipe is read once

    def _frames(self, indices: list[int]) -> Generator[Frame]:
        for index in indices:
            cancellation.check()
            source, noun = self._fetched.get(index, self._sources[index]), f"video frame {index}"
            if index in self._sampled and is_encoded(source) and not isinstance(source, Content):
                source = self._fetched[index] = fetch(source, noun)
            yield Frame(float(self.times[index]), load_with_alpha(source, noun))

    def close(self) -> None:
        super().close()
        while self._fetched:
            self._fetched.popitem()[1].close()
