"""Media that has been seen before is recognised by its bytes, and not decoded again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from inlaid.media import Media, identified
from inlaid.prompt.processor import Processor
from inlaid.prompt.spans import Span

Expansion = list[str | Span]

PIECE_OVERHEAD_BYTES = 512


class ExpansionCache:
    def __init__(self, processor: Processor, capacity: int) -> None:
        self._processor = processor
        self._capacity = capacity
        self._known: OrderedDict[Hashable, Expansion] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()
        self.nbytes = self.hits = self.misses = 0

    def expand(self, item: Media) -> Iterator[str | Span]:
        with identified(item) as (identity, opened):
            if known := self._recall(identity):
                yield from known
                return
            pieces = []
            for piece in self._processor.expand(opened):
                pieces.append(piece)
                yield piece
        if identity and _size(pieces) <= self._capacity:
            self._keep(identity, pieces)

    def _recall(self, identity: Hashable) -> Expansion | None:
        with self._lock:
            if identity not in self._known:
                self.misses += 1
                return None
            self.hits += 1
            self._known.move_to_end(identity)
            return self._known[identity]

    def _keep(self, identity: Hashable, pieces: Expansion) -> None:
        with self._lock:
            if self._known.setdefault(identity, pieces) is pieces:
                self.nbytes += _size(pieces)
            while self.nbytes > self._capacity:
                self.nbytes -= _size(self._known.popitem(last=False)[1])


def _size(pieces: Expansion) -> int:
    payloads = [piece.payload for piece in pieces if isinstance(piece, Span)]
    return sum(getattr(p, "nbytes", 0) for p in payloads) + PIECE_OVERHEAD_BYTES * len(pieces)
