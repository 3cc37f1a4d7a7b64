"""The memory that all media decoding in this process shares.

A decoder calls `claim` once it has read a header, and waits there until its pixels fit. The claim
lasts to the end of the enclosing `lease`, since the pixels are still being resized until then.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from inlaid import cancellation

BUDGET_BYTES = 512 << 20
# A claim counts as at least this, which also bounds how many decoders compete for the cores.
LEAST_BYTES = BUDGET_BYTES // 16
# Videos together, and any one picture, count as at most this. The rest is kept for small pictures.
MOST_BYTES = BUDGET_BYTES * 3 // 4


@dataclass(eq=False)
class _Claim:
    nbytes: int = 0
    is_lasting: bool = False


_current: ContextVar[_Claim | None] = ContextVar("decoding_claim", default=None)
_changed = threading.Condition()
_granted: set[_Claim] = set()
_waiting: list[_Claim] = []  # Oldest first.


@contextmanager
def lease() -> Iterator[None]:
    """Hold what is claimed inside the block until it ends."""
    token = _current.set(own := _Claim())
    try:
        yield
    finally:
        _current.reset(token)
        with _changed:
            _granted.discard(own)
            _changed.notify_all()


def claim(nbytes: int, *, is_lasting: bool = False) -> None:
    """Wait until `nbytes` fit. A lease holds the largest of its claims, not their sum.

    `is_lasting` marks a video, which may hold its claim for minutes. Outside a lease, as when a
    benchmark decodes a file, nothing is counted.
    """
    own, nbytes = _current.get(), min(max(nbytes, LEAST_BYTES), MOST_BYTES)
    if own is None or nbytes <= own.nbytes:
        return
    with _changed:
        _granted.discard(own)  # Two leases that each held on while they grew could deadlock.
        own.nbytes, own.is_lasting = nbytes, own.is_lasting or is_lasting
        _waiting.append(own)
        try:
            while not _may_begin(own):
                cancellation.check()
                _changed.wait(cancellation.POLL_SECONDS)
            _granted.add(own)
        finally:
            _waiting.remove(own)
            _changed.notify_all()


def _may_begin(own: _Claim) -> bool:
    """A claim may pass older ones that wait, but only into room that the oldest does not need."""
    oldest = _waiting[0]
    if sum(other.nbytes for other in _granted) + own.nbytes > BUDGET_BYTES:
        return False
    if own.is_lasting:
        lasting = sum(other.nbytes for other in _granted if other.is_lasting)
        return own is oldest and lasting + own.nbytes <= MOST_BYTES
    return own is oldest or own.nbytes <= BUDGET_BYTES - MOST_BYTES
