"""Turns a plan's chunks into a batch, inlays their media, and runs the decoder."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inlaid.layers.decoder import Batch
from inlaid.models import Model
from inlaid.prompt import ROWS
from inlaid.runtime.encoding import EncoderCache
from inlaid.runtime.scheduler import Chunk
from inlaid.runtime.windows import window_table

# Recordings are kept for this many batch sizes. Making one costs about as much as an eager step.
RECORDINGS = 4


class Runner:
    def __init__(self, model: Model, pages: int, window_pages: int, encoded: EncoderCache) -> None:
        self._model = model
        self._decoder = model.decoder
        self._ops = ops = model.decoder.ops
        self._encoded = encoded
        self._caches = [layer.new_cache(pages, window_pages) for layer in model.decoder.layers]
        self._layout, self._window_layout = ops.new_layout(), ops.new_layout()
        self._recordings: OrderedDict[int, tuple[Batch, Callable[[], Tensor]]] = OrderedDict()

    def run(self, chunks: list[Chunk]) -> NDArray[np.float32]:
        """A row of logits for each chunk that is its sequence's last, valid until the next run."""
        counts = [end - start for _, start, end in chunks]
        ends = [chunk.end for chunk in chunks]
        self._layout.assign(counts, ends, [chunk.sequence.pages for chunk in chunks])
        if self._decoder.window:
            self._window_layout.assign(counts, ends, [window_table(s, end) for s, _, end in chunks])
        token_ids = [token for s, start, end in chunks for token in s.token_ids[start:end]]
        positions = [sequence.positions(start, end) for sequence, start, end in chunks]
        if (axes := max(columns.shape[1] for columns in positions)) > 1:
            positions = [np.broadcast_to(columns, (len(columns), axes)) for columns in positions]
        batch = Batch(
            rows=self._decoder.embed(self._tensor(token_ids)),
            layout=self._layout,
            window_layout=self._window_layout,
            positional=self._decoder.config.positional(self._tensor(np.concatenate(positions))),
            caches=self._caches,
        )

        if all(s.remaining == 1 and start >= len(s.prompt.token_ids) for s, start, _ in chunks):
            logits = self._replay(replace(batch, rows=self._model.embed_generated(batch.rows)))
        else:
            last_rows = [end - 1 for end in accumulate(counts)]
            outputs = [row for row, chunk in zip(last_rows, chunks, strict=True) if chunk.is_last]
            logits = self._decoder(
                replace(self._inlay(batch, chunks), outputs=self._tensor(outputs))
            )
        return logits.cpu().numpy()

    def _inlay(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        rows, width = batch.rows, self._decoder.config.width
        deepstack: list[Tensor] = []
        modalities = np.zeros(len(rows), np.int64)
        row = 0
        for sequence, start, end in chunks:
            prompt, shift = sequence.prompt, row - start  # A token's row is its index + shift.
            for span in prompt.spans_in(start, end):
                first, last = max(span.start, start), min(span.end, end)
                whole = span.payload if span.modality == ROWS else self._encoded.rows(span)
                part = torch.as_tensor(whole[first - span.start : last - span.start])
                while len(deepstack) + 1 < part.shape[1] // width:
                    deepstack.append(torch.zeros_like(rows))
                for target, columns in zip([rows, *deepstack], part.split(width, 1), strict=False):
                    target[first + shift : last + shift] = columns
            if prompt.modalities is not None:
                given = prompt.modalities[start:end]
                modalities[row : row + len(given)] = given
            generated = slice(max(start, len(prompt.token_ids)) + shift, end + shift)
            rows[generated] = self._model.embed_generated(rows[generated])
            row = end + shift
        marked = self._tensor(modalities) if modalities.any() else None
        return replace(batch, deepstack=deepstack, modalities=marked)

    def _replay(self, batch: Batch) -> Tensor:
        """A step of nothing but decodes differs from the last one only in its inputs."""
        size = len(batch.rows)
        if size not in self._recordings:
            self._recordings[size] = batch, self._ops.record(lambda: self._decoder(batch))
            if len(self._recordings) > RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(size)
        recorded, replay = self._recordings[size]
        recorded.rows.copy_(batch.rows)
        for table, values in zip(recorded.positional, batch.positional, strict=True):
            table.copy_(values)
        return replay()

    def _tensor(self, integers: list[int] | NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(np.asarray(integers, np.int64)).to(self._ops.device)
