"""The interface of an opened video, whether it is a file, an animation or a list of frames."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, NDArray

from inlaid import notices
from inlaid.errors import InputError
from inlaid.media.image.background import background_for, flattened, sample

_BACKGROUND_SAMPLES = 9


@dataclass(frozen=True, eq=False)
class Frame:
    time: float  # seconds from the first frame
    image: PIL.Image.Image  # upright RGB


class Clip(ABC):
    """A video whose frames have been timed, and are decoded on demand."""

    times: NDArray[np.float64]  # of each frame, in seconds, ascending from 0
    duration: float  # in seconds, to the end of the last frame

    def __init__(self, times: ArrayLike, duration: float) -> None:
        self.times = np.array(times, np.float64)
        self.times.flags.writeable = False
        self.duration = duration
        self._passes = ExitStack()

    @property
    def rate(self) -> float:
        """The mean number of frames a second."""
        return len(self.times) / self.duration

    def frames(self, indices: Iterable[int]) -> Iterator[Frame]:
        """One frame for each of the ascending indices into `times`, which may repeat.

        In place of a frame that does not decode comes the next good one, or failing that the
        last good one, with its own time and a warning.
        """
        wanted = [int(index) for index in indices]
        if any(a > b for a, b in pairwise([0, *wanted, len(self.times) - 1])):
            raise ValueError(f"frame indices must ascend within 0..{len(self.times) - 1}")
        return self._passes.enter_context(closing(self._opaque_frames(wanted)))

    def thumbnails(self, frames: range, size: tuple[int, int]) -> Generator[NDArray[np.uint8]]:
        """Small RGB copies, quickly, for telling frames apart. They need not be upright."""
        for frame in self.frames(frames):
            yield np.asarray(frame.image.resize(size, PIL.Image.Resampling.BOX))

    def close(self) -> None:
        """Free the decoders of unfinished calls to `frames`."""
        self._passes.close()

    @abstractmethod
    def _frames(self, indices: list[int]) -> Generator[Frame]:
        """Like `frames`, except that a frame with transparent parts is RGBA."""

    def _opaque_frames(self, indices: list[int]) -> Generator[Frame]:
        with closing(self._frames(indices)) as frames:
            for frame in frames:
                if frame.image.mode != "RGB":
                    frame = Frame(frame.time, flattened(frame.image, self._background))
                yield frame

    @cached_property
    def _sampled(self) -> list[int]:
        """The indices of the frames from which the background is chosen."""
        places = np.linspace(0, len(self.times) - 1, _BACKGROUND_SAMPLES)
        return sorted({round(place) for place in places})

    @cached_property
    def _background(self) -> int:
        samples = []
        # What is wrong with these frames is reported only if they are asked for.
        with (
            notices.collected(),
            suppress(InputError),
            closing(self._frames(self._sampled)) as frames,
        ):
            for frame in frames:
                if frame.image.mode == "RGBA":
                    samples.append(sample(frame.image))
        return background_for(samples)
