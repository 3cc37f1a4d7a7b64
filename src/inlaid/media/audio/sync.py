"""Puts decoded sound at the times that its timestamps give, as a player does."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid.media.errors import warn
from inlaid.media.source import Reader

Block = tuple[int, NDArray[Any]]  # sample rate, [channels, time]

# In seconds. Timestamps are rounded, and some codecs' are off by a frame or two.
TOLERANCE = 0.1
# A gap costs no bytes, so a file's gaps together may last an hour, or longer in a large file.
GAP_SECONDS, BYTES_PER_GAP_SECOND = 3600, 100
SQUEEZE = 0.05  # Sound that has fallen behind its timestamps is played faster by this much.


class Stamped(NamedTuple):
    time: float | None  # in seconds from where the player starts
    rate: int
    samples: NDArray[Any]


class Clock:
    """Counts the sound given out. It fills gaps with silence, and speeds up overlapping sound."""

    def __init__(self, reader: Reader) -> None:
        self.now = 0.0  # seconds given out
        self.inner_gaps = 0.0  # seconds of silence put in after the sound began
        self._reader = reader
        self._has_warned = False
        self._allowance = max(GAP_SECONDS, reader.content.size / BYTES_PER_GAP_SECOND)

    def place(self, blocks: Iterable[Stamped]) -> Iterator[Block]:
        """Yield one recording's blocks at their times, following any earlier recordings."""
        start = shift = self.now
        latest, late = -np.inf, 0.0
        for block, following in pairwise(chain(blocks, [None])):
            assert block is not None
            time, rate, samples = block
            if time is not None and not _is_stray(latest, time, following and following.time):
                gap = shift + time - self.now
                if time < latest and gap < -TOLERANCE:  # recordings that were joined
                    shift -= gap
                elif gap > self._allowance:
                    shift -= gap
                    loss = f"a gap of {gap:,.0f} s in its timestamps was closed at {self.now:.1f} s"
                    self._warn_once(loss)
                elif gap > TOLERANCE:
                    self._allowance -= gap
                    self.inner_gaps += gap * (self.now > start)
                    yield from self._silence(round(gap * rate), rate)
                latest, gap = time, shift + time - self.now
                late = -gap if late or gap < -TOLERANCE else 0.0
            if (cut := round(min(late * rate, SQUEEZE * samples.shape[1]))) > 0:
                samples = _squeezed(samples, samples.shape[1] - cut)
            late = late - cut / rate if cut > 0 else 0.0
            self.now += samples.shape[1] / rate
            yield rate, samples

    def _silence(self, count: int, rate: int) -> Iterator[Block]:
        for done in range(0, count, rate):
            self._reader.check_time()
            yield rate, np.zeros((1, min(rate, count - done)), np.float32)
        self.now += count / rate

    def _warn_once(self, loss: str) -> None:
        if not self._has_warned:
            warn(self._reader.content.name, loss, "later times may differ from a player's")
        self._has_warned = True


def _is_stray(before: float, time: float, after: float | None) -> bool:
    """Whether a timestamp is out of line with both of its neighbours, as a damaged one is."""
    return after is not None and before <= after and not before <= time <= after


def _squeezed(samples: NDArray[Any], length: int) -> NDArray[Any]:
    old = np.arange(samples.shape[1])
    new = np.arange(length) * (len(old) / length)
    return np.array([np.interp(new, old, channel) for channel in samples]).astype(samples.dtype)
