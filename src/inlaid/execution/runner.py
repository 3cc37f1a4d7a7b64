"""Turns a plan's chunks into a step, inlays their media, and has it run."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inlaid.execution.encoding import EncoderCache
from inlaid.execution.executor import ModelExecutor, Places, Step
from inlaid.models import Model, Pooling
from inlaid.ops import PAGE_TOKENS, upload
from inlaid.prompt import ROWS
from inlaid.scheduling.scheduler import STEP_TOKENS, Chunk
from inlaid.scheduling.windows import window_table

if TYPE_CHECKING:
    from inlaid.execution.parallel.group import WorkerGroup


class ModelRunner:
    def __init__(
        self,
        model: Model,
        stage: ModelExecutor,
        encoded: EncoderCache,
        workers: "WorkerGroup | None",
        give_way: Callable[[], None],
    ) -> None:
        self._model = model
        self._decoder = model.decoder
        self._device = model.decoder.ops.device
        self._stage = stage
        self._encoded = encoded
        self._workers = workers
        self._give_way = give_way

    def kind(self, chunk: Chunk) -> tuple[str, Pooling | None]:
        """What chunks must have in common to run together: a decoder, and a use of its rows."""
        adapter = chunk.sequence.prompt.adapter
        return adapter if adapter in self._model.adapted else "", chunk.sequence.pooling

    def run(self, chunks: list[Chunk]) -> Iterable[NDArray[np.float32]]:
        """For each chunk that is its sequence's last: logits, valid until the next run, or the
        pooled row. All chunks are of one `kind`."""
        decoder, pooling = self.kind(chunks[0])
        if self._decoder.config.cross_tokens and not (chunks := self._remember(decoder, chunks)):
            return ()
        step = self._step(decoder, chunks)
        if all(s.remaining == 1 and start >= len(s.prompt.token_ids) for s, start, _ in chunks):
            rows = self._model.embed_generated(step.rows)
            return self._result(replace(step, work="decode", rows=rows))

        step = self._inlay(replace(step, work="states" if pooling else "logits"), chunks)
        if pooling == "mean":
            return _means(chunks, self._result(step))
        ends = accumulate(end - start for _, start, end in chunks)
        outputs = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.is_last]
        return self._result(replace(step, outputs=self._tensor(outputs)))

    def close(self) -> None:
        self._stage.close()
        if self._workers:
            self._workers.close()

    def _run(self, step: Step) -> Tensor:
        pause = self._give_way if len(step.rows) > STEP_TOKENS else None
        if self._workers:
            return self._workers.run(self._stage, step, pause)
        return self._stage.run(step, pause)

    def _result(self, step: Step) -> NDArray[np.float32]:
        return self._run(step).cpu().numpy()

    def _remember(self, decoder: str, chunks: list[Chunk]) -> list[Chunk]:
        """Rows to attend across to only leave their keys in the cache. Returns the other rows."""
        slots = self._decoder.config.cross_slots
        for sequence, start, end in chunks:
            if (count := min(end, slots) - start) > 0:
                rows = self._encoded.rows(sequence.prompt.spans[0])[start : start + count]
                places = Places([count], [start + count], [sequence.pages])
                self._run(Step("remember", decoder, rows, places))
        return [Chunk(s, max(start, slots), end) for s, start, end in chunks if end > slots]

    def _step(self, name: str, chunks: list[Chunk]) -> Step:
        decoder, device = self._model.decoder_for(name), self._device
        counts = [end - start for _, start, end in chunks]
        crossed, slots = decoder.config.cross_tokens, decoder.config.cross_slots
        ends, pages = [chunk.end - slots for chunk in chunks], [s.pages for s, _, _ in chunks]
        windows = [window_table(s, end) for s, _, end in chunks if decoder.window]
        token_ids = [token for s, start, end in chunks for token in s.token_ids[start:end]]
        positions = [sequence.positions(start, end) for sequence, start, end in chunks]
        if (axes := max(columns.shape[1] for columns in positions)) > 1:
            positions = [np.broadcast_to(columns, (len(columns), axes)) for columns in positions]
        places = torch.from_numpy(np.concatenate(positions).astype(np.int64) - slots)
        adapters = [sequence.prompt.adapter for sequence, _, _ in chunks]

        def factors(adapter: str) -> Tensor:
            applies = np.array([[own == adapter] for own in adapters], np.float32)
            return upload(applies.repeat(counts, axis=0), device)

        return Step(
            work="logits",
            decoder=name,
            rows=decoder.placed(decoder.embed(self._tensor(token_ids)), upload(places, device)),
            places=Places(counts, ends, [own[slots // PAGE_TOKENS :] for own in pages]),
            window_places=Places(counts, ends, windows) if windows else None,
            cross_places=Places(counts, [crossed] * len(chunks), pages) if crossed else None,
            positional=tuple(upload(table, device) for table in decoder.config.positional(places)),
            adapters={adapter: factors(adapter) for adapter in sorted({*adapters} - {"", name})},
        )

    def _inlay(self, step: Step, chunks: list[Chunk]) -> Step:
        rows, width = step.rows, self._decoder.config.width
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
        return replace(step, deepstack=deepstack, modalities=marked)

    def _tensor(self, integers: list[int]) -> Tensor:
        return upload(np.asarray(integers, np.int64), self._device)


def _means(chunks: list[Chunk], rows: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    means = []
    for chunk in chunks:
        sequence, start, end = chunk
        own, rows = np.split(rows, [end - start])
        sequence.row_sum = own.sum(0, np.float64) + (sequence.row_sum if start else 0)
        if chunk.is_last:
            means.append(np.asarray(sequence.row_sum / end, np.float32))
    return means
