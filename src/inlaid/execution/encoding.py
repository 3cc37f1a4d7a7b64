"""Runs encoders a slice of time at a time, so that other requests can go on in between."""

import time
from collections.abc import Mapping

from inlaid.errors import InlaidError
from inlaid.layers.encoder import Encoding
from inlaid.models import Encoder
from inlaid.ops import Buffer, Ops
from inlaid.prompt import Span
from inlaid.scheduling import encoder_cache

# How long an encode runs before other streams get a token, and new requests are admitted.
SLICE_SECONDS, LONGEST_SLICE_SECONDS = 0.03, 0.1


class EncoderRunner:
    def __init__(self, encoders: Mapping[str, Encoder], capacity: int, ops: Ops) -> None:
        self.cache = encoder_cache.EncoderCache[Buffer](capacity)
        self._ops = ops
        self._encoders = encoders
        self._paused: tuple[Span, Encoding] | None = None

    def rows(self, span: Span) -> Buffer:
        return self.cache[span.digest]

    def advance(self, span: Span | None, owed: float = 0.0) -> bool:
        """Works on `span`, and drops any other encode. True once its rows are in the cache.

        `owed` is the time that the decoder has just had. Given less, encodes starve under load.
        """
        paused, self._paused = self._paused, None
        if span is None:
            return False
        resumes = paused and paused[0] is span
        encoding = paused[1] if paused and resumes else self._encoders[span.modality](span.payload)
        deadline = time.perf_counter() + min(max(owed, SLICE_SECONDS), LONGEST_SLICE_SECONDS)
        adapters = {span.adapter: None} if span.adapter else {}
        try:
            with self._ops.adapting(adapters), self._ops.running_ahead():
                next(encoding)
                while time.perf_counter() < deadline:
                    next(encoding)
        except StopIteration as finished:
            self._keep(span, finished.value)
            return True
        self._paused = span, encoding
        return False

    def _keep(self, span: Span, rows: Buffer) -> None:
        if len(rows) != span.length:
            raise InlaidError(
                f"the {span.modality} encoder gave {len(rows)} rows for {span.length} "
                "placeholders; the checkpoint's processor and model configs disagree"
            )
        self.cache.add(span.digest, self._ops.clone(self._ops.upload(rows)))
