"""What an opened video offers, whatever it is made of."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, NDArray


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
        """Mean frames a second."""
        return len(self.times) / self.duration

    def frames(self, indices: Iterable[int]) -> Iterator[Frame]:
        """One frame for each of the ascending indices into `times`, which may repeat.

        In place of a frame that does not decode comes the next good one, or failing that the
        last good one, with its own time.
        """
        wanted = [int(index) for index in indices]
        if any(a > b for a, b in pairwise([0, *wanted, len(self.times) - 1])):
            raise ValueError(f"frame indices must ascend within 0..{len(self.times) - 1}")
        return self._passes.enter_context(closing(self._frames(wanted)))

    def close(self) -> None:
        """Free the decoders of unfinished calls to `frames`."""
        self._passes.close()

    @abstractmethod
    def _frames(self, indices: list[int]) -> Generator[Frame]: ...
