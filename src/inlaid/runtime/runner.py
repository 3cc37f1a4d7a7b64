"""Turns a plan's chunks into a batch, inlays their media, and runs the decoder."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inlaid.layers.decoder import BareDecoder, Batch
from inlaid.models import Model, Pooling
from inlaid.ops import PAGE_TOKENS, upload
from inlaid.prompt import ROWS
from inlaid.runtime.encoding import EncoderCache
from inlaid.runtime.scheduler import STEP_TOKENS, Chunk
from inlaid.runtime.turns import give_way
from inlaid.runtime.windows import window_table

# Recordings are kept for this many batch sizes. Making one costs about as much as an eager step.
RECORDINGS = 4

Recording = tuple[Batch, Callable[[], Tensor]]


class Runner:
    def __init__(self, model: Model, pages: int, window_pages: int, encoded: EncoderCache) -> None:
        self._model = model
        self._decoder = model.decoder
        self._ops = ops = model.decoder.ops
        self._encoded = encoded
        self._caches = [layer.new_cache(pages, window_pages) for layer in model.decoder.layers]
        self._layout, self._window_layout, self._cross_layout = (ops.new_layout() for _ in range(3))
        self._recordings: OrderedDict[tuple[BareDecoder, int], Recording] = OrderedDict()

    def run(self, chunks: list[Chunk]) -> Iterable[NDArray[np.float32]]:
        """For each chunk that is its sequence's last: logits, valid until the next run, or the
        pooled row. All chunks are of one `kind`."""
        adapter, pooling = kind(chunks[0])
        decoder = self._model.adapted[adapter] if adapter else self._decoder
        if decoder.config.cross_tokens and not (chunks := self._remember(decoder, chunks)):
            return ()
        batch = self._batch(decoder, chunks)
        if all(s.remaining == 1 and start >= len(s.prompt.token_ids) for s, start, _ in chunks):
            batch = replace(batch, rows=self._model.embed_generated(batch.rows))
            return self._replay(decoder, batch).cpu().numpy()

        batch = self._inlay(batch, chunks)
        if pooling == "mean":
            return _means(chunks, decoder.states(batch).cpu().numpy())
        ends = accumulate(end - start for _, start, end in chunks)
        outputs = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.is_last]
        batch = replace(batch, outputs=self._tensor(outputs))
        return (decoder.states(batch) if pooling else decoder(batch)).cpu().numpy()

    def _remember(self, decoder: BareDecoder, chunks: list[Chunk]) -> list[Chunk]:
        """Rows to attend across to only leave their keys in the cache. Returns the other rows."""
        slots = decoder.config.cross_slots
        for sequence, start, end in chunks:
            if (count := min(end, slots) - start) > 0:
                rows = self._encoded.rows(sequence.prompt.spans[0])[start : start + count]
                self._layout.assign([count], [start + count], [sequence.pages])
                for layer, cache in zip(decoder.layers, self._caches, strict=True):
                    layer.remember(rows, self._layout, cache)
        return [Chunk(s, max(start, slots), end) for s, start, end in chunks if end > slots]

    def _batch(self, decoder: BareDecoder, chunks: list[Chunk]) -> Batch:
        counts = [end - start for _, start, end in chunks]
        crossed, slots = decoder.config.cross_tokens, decoder.config.cross_slots
        ends, pages = [chunk.end - slots for chunk in chunks], [s.pages for s, _, _ in chunks]
        self._layout.assign(counts, ends, [own[slots // PAGE_TOKENS :] for own in pages])
        if crossed:
            self._cross_layout.assign(counts, [crossed] * len(chunks), pages)
        if decoder.window:
            self._window_layout.assign(counts, ends, [window_table(s, end) for s, _, end in chunks])
        token_ids = [token for s, start, end in chunks for token in s.token_ids[start:end]]
        positions = [sequence.positions(start, end) for sequence, start, end in chunks]
        if (axes := max(columns.shape[1] for columns in positions)) > 1:
            positions = [np.broadcast_to(columns, (len(columns), axes)) for columns in positions]
        places = torch.from_numpy(np.concatenate(positions).astype(np.int64) - slots)
        device = self._ops.device
        return Batch(
            rows=decoder.placed(decoder.embed(self._tensor(token_ids)), upload(places, device)),
            layout=self._layout,
            window_layout=self._window_layout,
            cross_layout=self._cross_layout,
            positional=tuple(upload(table, device) for table in decoder.config.positional(places)),
            caches=self._caches,
            pause=give_way if len(token_ids) > STEP_TOKENS else None,
        )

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
                part = upload(whole[first - span.start : last - span.start], rows.device)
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
        marked = torch.from_numpy(modalities) if modalities.any() else None
        return replace(batch, deepstack=deepstack, modalities=marked)

    def _replay(self, decoder: BareDecoder, batch: Batch) -> Tensor:
        """A step of nothing but decodes differs from the last one only in its inputs."""
        key = decoder, len(batch.rows)
        if key not in self._recordings:
            self._recordings[key] = batch, self._ops.record(lambda: decoder(batch))
            if len(self._recordings) > RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recorded, replay = self._recordings[key]
        recorded.rows.copy_(batch.rows)
        for table, values in zip(recorded.positional, batch.positional, strict=True):
            table.copy_(values)
        return replay()

    def _tensor(self, integers: list[int]) -> Tensor:
        return upload(np.asarray(integers, np.int64), self._ops.device)


def kind(chunk: Chunk) -> tuple[str, Pooling | None]:
    """What chunks must have in common to run together."""
    return chunk.sequence.prompt.adapter, chunk.sequence.pooling


def _means(chunks: list[Chunk], rows: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    means = []
    for chunk in chunks:
        sequence, start, end = chunk
        own, rows = np.split(rows, [end - start])
        sequence.row_sum = own.sum(0, np.float64) + (sequence.row_sum if start else 0)
        if chunk.is_last:
            means.append(np.asarray(sequence.row_sum / end, np.float32))
    return means
