"""Runs encoders a slice of time at a time, and keeps their rows by content."""

import time
from collections import OrderedDict
from collections.abc import Container, Mapping

from torch import Tensor

from inlaid.errors import InlaidError
from inlaid.layers.encoder import Encoding
from inlaid.models import Encoder
from inlaid.ops import Ops
from inlaid.prompt import Span

# How long an encode runs before other streams get a token, and newcomers a look.
SLICE_SECONDS, LONGEST_SLICE_SECONDS = 0.03, 0.1


class EncoderCache:
    def __init__(self, encoders: Mapping[str, Encoder], capacity: int, ops: Ops) -> None:
        self._ops = ops
        self._encoders = encoders
        self._capacity = capacity
        self._rows: OrderedDict[bytes, Tensor] = OrderedDict()  # Least recently used first.
        self._paused: tuple[Span, Encoding] | None = None
        self.nbytes = 0
        self.encodes = 0

    def __contains__(self, digest: object) -> bool:
        return digest in self._rows

    def rows(self, span: Span) -> Tensor:
        self._rows.move_to_end(span.digest)
        return self._rows[span.digest]

    def advance(self, span: Span | None, owed: float = 0.0) -> bool:
        """Work on `span`, dropping any other encode. True once its rows are in the cache.

        `owed` is the time that the decoder has just had. Given less, encodes starve under load.
        """
        paused, self._paused = self._paused, None
        if span is None:
            return False
        resumes = paused and paused[0] is span
        encoding = paused[1] if paused and resumes else self._encoders[span.modality](span.payload)
        deadline = time.perf_counter() + min(max(owed, SLICE_SECONDS), LONGEST_SLICE_SECONDS)
        try:
            with self._ops.adapting({span.adapter: None} if span.adapter else {}):
                next(encoding)
                while time.perf_counter() < deadline:
                    next(encoding)
        except StopIteration as finished:
            self._keep(span, finished.value)
            return True
        self._paused = span, encoding
        return False

    def trim(self, needed: Container[bytes]) -> None:
        """What the next steps need stays, even past the capacity, so every request can go on."""
        for digest in list(self._rows):
            if self.nbytes <= self._capacity:
                return
            if digest not in needed:
                self.nbytes -= self._rows.pop(digest).nbytes

    def _keep(self, span: Span, rows: Tensor) -> None:
        if len(rows) != span.length:
            raise InlaidError(
                f"the {span.modality} encoder gave {len(rows)} rows for {span.length} "
                "placeholders; the checkpoint's processor and model configs disagree"
            )
        self._rows[span.digest] = rows.clone()  # Out of the back end's working space.
        self.nbytes += rows.nbytes
        self.encodes += 1
