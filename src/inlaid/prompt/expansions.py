"""The processor cache: media that was seen before is known by its hash, and not decoded again."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from inlaid import cancellation, notices
from inlaid.media import Media, budget, open_hashed
from inlaid.media.errors import printable
from inlaid.media.source import name_of
from inlaid.prompt.processor import Processor
from inlaid.prompt.spans import Span

Expansion = list[str | Span]

PIECE_OVERHEAD_BYTES = 512


class _Entry(NamedTuple):
    pieces: Expansion
    # Without the item's name, since the next caller may have the same bytes under another.
    warnings: list[str]

    @property
    def nbytes(self) -> int:
        payloads = [piece.payload for piece in self.pieces if isinstance(piece, Span)]
        overhead = PIECE_OVERHEAD_BYTES * len(self.pieces)
        return sum(getattr(payload, "nbytes", 0) for payload in payloads) + overhead


class ExpansionCache:
    def __init__(self, processor: Processor, capacity: int) -> None:
        self._processor = processor
        self._capacity = capacity
        self._known: OrderedDict[Hashable, _Entry] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()
        self.nbytes = self.hits = self.misses = 0

    def expand(self, item: Media, room: float = math.inf) -> Expansion:
        """The item's spans and the text around them. A known item repeats its warnings.

        Decoding stops as soon as the spans hold more than `room` tokens.
        """
        with open_hashed(item) as (identity, opened):
            prefix = f"{printable(name_of(opened.source, opened.modality))}: "
            if (entry := self._recall(identity)) is None:
                with budget.lease(), notices.collected() as lines:
                    pieces, is_whole = self._decode(opened, room)
                entry = _Entry(pieces, [line.removeprefix(prefix) for line in lines])
                if identity and is_whole and entry.nbytes <= self._capacity:
                    self._keep(identity, entry)
        for line in entry.warnings:
            notices.warn(prefix + line)
        return entry.pieces

    def _decode(self, item: Media, room: float) -> tuple[Expansion, bool]:
        pieces: Expansion = []
        for piece in self._processor.expand(item):
            cancellation.check()
            pieces.append(piece)
            if isinstance(piece, Span) and (room := room - piece.length) < 0:
                return pieces, False
        return pieces, True

    def _recall(self, identity: Hashable) -> _Entry | None:
        with self._lock:
            if identity not in self._known:
                self.misses += 1
                return None
            self.hits += 1
            self._known.move_to_end(identity)
            return self._known[identity]

    def _keep(self, identity: Hashable, entry: _Entry) -> None:
        with self._lock:
            if self._known.setdefault(identity, entry) is entry:
                self.nbytes += entry.nbytes
            while self.nbytes > self._capacity:
                self.nbytes -= self._known.popitem(last=False)[1].nbytes
