"""A prompt: token ids, and the spans of them whose embeddings come from elsewhere."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROWS = "rows"  # The modality of embeddings that the caller supplies, which need no encoder.


@dataclass(frozen=True, eq=False)
class Span:
    """One run of placeholders, filled by one call of an encoder: a tile, a frame, a canvas.

    `digest` covers all that the rows depend on. It keys the encoder cache, and enters the keys of
    the pages that the span touches.
    """

    modality: str
    digest: bytes
    length: int
    payload: Any
    start: int = 0
    adapter: str = ""  # The name of an adapter that changes the encoder, if any.
    is_two_way: bool = False  # Its tokens also see its later ones, so no chunk ends inside it.

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]
    spans: Sequence[Span] = ()  # In order, and disjoint.
    # [tokens, axes], where positions are not simply 0, 1, 2... The answer goes on from the largest.
    positions: NDArray[np.int64] | None = None
    # [tokens], for decoders that route by modality. Text, and so the answer, is 0.
    modalities: NDArray[np.int64] | None = None
    adapter: str = ""  # One of the engine's adapters, or of the model's adapted decoders.
    pool_from: int = 0  # The first token that counts where all rows are pooled.

    def spans_in(self, start: int, end: int) -> Sequence[Span]:
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        return self.spans[first : bisect_left(self.spans, end, key=lambda span: span.start)]


def digest_of(values: NDArray[Any], *options: object) -> bytes:
    hashed = hashlib.sha256(repr((values.shape, values.dtype.str, options)).encode())
    hashed.update(np.ascontiguousarray(values).data)
    return hashed.digest()
