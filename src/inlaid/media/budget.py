"""The memory budget that all media decoding in this process shares, and its only limiter.

A decoder calls `claim` once it has read a header, and waits there until its pixels fit. The claim
lasts to the end of the enclosing `lease`, since the pixels are still being resized until then.

The budget is divided into lanes, so that a small picture never waits for a large picture, nor any
picture for a video.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from inlaid import cancellation


class _Lane:
    """A semaphore of bytes: first come, first served."""

    def __init__(self, capacity: int, decoders: int) -> None:
        self.capacity = capacity
        self.min_share = capacity // decoders  # Smaller claims count as this, to spare the cores.
        self._free = capacity
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    def acquire(self, nbytes: int) -> None:
        with self._changed:
            self._queue.append(ticket := object())
            try:
                while self._queue[0] is not ticket or nbytes > self._free:
                    cancellation.check()
                    self._changed.wait(cancellation.POLL_SECONDS)
                self._free -= nbytes
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def release(self, nbytes: int) -> None:
        with self._changed:
            self._free += nbytes
            self._changed.notify_all()


_SMALL_PICTURES = _Lane(128 << 20, decoders=4)
_LARGE_PICTURES = _Lane(640 << 20, decoders=4)
_VIDEOS = _Lane(512 << 20, decoders=6)


@dataclass
class _Lease:
    lane: _Lane | None = None
    nbytes: int = 0

    def release(self) -> None:
        if self.lane:
            self.lane.release(self.nbytes)
        self.lane, self.nbytes = None, 0


_current: ContextVar[_Lease | None] = ContextVar("decoding_lease", default=None)


@contextmanager
def lease() -> Iterator[None]:
    """Hold the memory that is claimed inside the block until the block ends."""
    token = _current.set(own := _Lease())
    try:
        yield
    finally:
        _current.reset(token)
        own.release()


def claim(nbytes: int, *, is_video: bool = False) -> None:
    """Wait until `nbytes` fit. A lease holds the largest of its claims, not their sum.

    A video has its own lane because it may hold its claim for minutes. A claim that exceeds its
    lane has the lane to itself. Outside a lease, as in a benchmark, nothing is counted.
    """
    if (own := _current.get()) is None:
        return
    nbytes = max(nbytes, own.nbytes)
    if is_video or own.lane is _VIDEOS:
        lane = _VIDEOS
    else:
        lane = _SMALL_PICTURES if nbytes <= _SMALL_PICTURES.min_share else _LARGE_PICTURES
    nbytes = min(max(nbytes, lane.min_share), lane.capacity)
    if (lane, nbytes) != (own.lane, own.nbytes):
        own.release()  # Two leases that each held on while they grew could deadlock.
        lane.acquire(nbytes)
        own.lane, own.nbytes = lane, nbytes
