"""A model that keeps its encoders' rows, so that they can be compared with another's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from inlaid.config import EngineConfig
from inlaid.layers.encoder import Encoding
from inlaid.models import Encoder, Model
from inlaid.prompt import Prompt
from inlaid.weights import Share


@dataclass(frozen=True)
class _Recorder:
    encoder: Encoder
    rows: dict[int, Tensor]

    def working_bytes(self, tokens: int, /) -> int:
        return self.encoder.working_bytes(tokens)

    def __call__(self, payload: Any, /) -> Encoding:
        rows = yield from self.encoder(payload)
        self.rows[id(payload)] = rows.to("cpu", torch.float32, copy=True)
        return rows


class RecordingConfig(EngineConfig):
    @cached_property
    def _rows(self) -> dict[int, Tensor]:
        """By the identity of the payload."""
        return {}

    def load(self, share: Share | None = None) -> Model:
        model = super().load(share)
        recorders = {name: _Recorder(own, self._rows) for name, own in model.encoders.items()}
        return replace(model, encoders=recorders)

    def rows_of(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """For each of all the prompts that have run, its spans' rows end to end."""
        # Of equal spans, only one was encoded.
        encoded = {
            span.digest: self._rows[id(span.payload)]
            for prompt in prompts
            for span in prompt.spans
            if id(span.payload) in self._rows
        }
        return [
            torch.cat([encoded[s.digest] for s in p.spans] or [torch.empty(0)]) for p in prompts
        ]
