"""A model that keeps its encoders' rows, so that they can be compared with another's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.config.engine import EngineConfig
from inlaid.layers.encoder import Encoding
from inlaid.models import Encoder, EncoderModel, Model
from inlaid.ops import Ops
from inlaid.prompt import Prompt
from inlaid.weights import Share


@dataclass(frozen=True)
class _Recorder:
    encoder: Encoder
    ops: Ops
    rows: dict[int, NDArray[np.float32]]

    def working_bytes(self, tokens: int, /) -> int:
        return self.encoder.working_bytes(tokens)

    def __call__(self, payload: Any, /) -> Encoding:
        rows = yield from self.encoder(payload)
        self.rows[id(payload)] = np.array(self.ops.download(rows), np.float32)
        return rows


class RecordingConfig(EngineConfig):
    @cached_property
    def _rows(self) -> dict[int, NDArray[np.float32]]:
        """The rows of each encode, by the identity of its payload."""
        return {}

    def load(self, share: Share | None = None) -> Model | EncoderModel:
        model = super().load(share)
        recorders = {
            name: _Recorder(own, self.ops, self._rows) for name, own in model.encoders.items()
        }
        return replace(model, encoders=recorders)

    def rows_of(self, prompts: Sequence[Prompt]) -> list[NDArray[np.float32]]:
        """Each prompt's encoder rows, end to end. `prompts` are all those that have run."""
        # Of equal spans, only one was encoded.
        encoded = {
            span.digest: self._rows[id(span.payload)]
            for prompt in prompts
            for span in prompt.spans
            if id(span.payload) in self._rows
        }
        return [
            np.concatenate([encoded[s.digest] for s in p.spans] or [np.empty(0, np.float32)])
            for p in prompts
        ]
