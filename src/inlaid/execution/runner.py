"""Turns the scheduler's chunks into a step, inlays their media, and has the step run."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from inlaid.execution.drafting import DraftRunner
from inlaid.execution.encoding import EncoderRunner
from inlaid.execution.executor import ModelExecutor, Places, Step
from inlaid.models import Model, Pooling
from inlaid.ops import CONTINUED, FRESH, PAGE_TOKENS, Buffer, Ops
from inlaid.prompt import ROWS
from inlaid.scheduling.scheduler import STEP_TOKENS, Chunk
from inlaid.scheduling.sequence import Sequence, positions_of
from inlaid.scheduling.windows import window_table

if TYPE_CHECKING:
    from inlaid.execution.parallel.group import WorkerGroup

Output = NDArray[np.float32]  # A sequence's logits, or its pooled row.
Outputs = NDArray[np.float32]  # Several of those, as rows.


class ModelRunner:
    def __init__(
        self,
        model: Model,
        executor: ModelExecutor,
        encoders: EncoderRunner,
        workers: "WorkerGroup | None",
        give_way: Callable[[], None] | None = None,
        drafts: DraftRunner | None = None,
    ) -> None:
        """`give_way` is called between the layers of a step that is longer than usual."""
        self._model, self._ops, self._spec = model, model.ops, model.spec
        self._executor = executor
        self._encoders = encoders
        self._workers = workers
        self._give_way = give_way
        self._drafts = drafts
        # What each of a sequence's earlier chunks adds to its pooled rows.
        self._parts: WeakKeyDictionary[Sequence, list[NDArray[Any]]] = WeakKeyDictionary()

    def kind(self, chunk: Chunk) -> tuple[str, Pooling | None]:
        """What chunks must have in common to run together: a decoder, and a use of its rows."""
        adapter = chunk.sequence.prompt.adapter
        return adapter if adapter in self._model.adapted else "", chunk.sequence.pooling

    def run(self, chunks: list[Chunk]) -> Outputs:
        """A row for each chunk that is its sequence's last, and one more for each drafted token.
        They are valid until the next run. All chunks are of one `kind`."""
        decoder, pooling = self.kind(chunks[0])
        if self._spec.state.cross_tokens and not (chunks := self._write_cross(decoder, chunks)):
            return np.empty((0, 0), np.float32)
        step = self._step(decoder, chunks)
        if self._drafts and not pooling:  # The rows are inlaid in place, so it sees the media.
            step = replace(step, states=self._drafts.expect(step, chunks))
        if all(chunk.is_decode for chunk in chunks):
            rows = self._model.embed_generated(step.rows)
            return self._result(replace(step, work="decode", rows=rows))

        step = self._inlay(step, chunks)
        if pooling:
            step = replace(step, work="alignment" if pooling == "alignment" else "states")
        if not chunks[0].sequence.pools_all:
            ends = list(accumulate(end - start for _, start, end in chunks))
            ending = [number for number, chunk in enumerate(chunks) if chunk.is_last]
            lasts = self._integers([ends[number] - 1 for number in ending])
            outputs = self._result(replace(step, outputs=lasts, ending=ending))
        else:
            outputs = self._pool(chunks, self._result(step))
        return self._model.decoder.after_pooling(outputs) if pooling else outputs

    def prefault(self, page: int) -> None:
        self._executor.prefault(page)

    def close(self) -> None:
        self._executor.close()
        self._model.release()
        if self._workers:
            self._workers.close()

    def _run(self, step: Step) -> Buffer:
        pause = self._give_way if len(step.rows) > STEP_TOKENS else None
        if self._workers:
            return self._workers.run(self._executor, step, pause)
        return self._executor.run(step, pause)

    def _result(self, step: Step) -> NDArray[np.float32]:
        return self._ops.download(self._run(step))

    def _write_cross(self, decoder: str, chunks: list[Chunk]) -> list[Chunk]:
        """Caches the keys of the encoder rows in `chunks`, and returns the chunks' other tokens."""
        first = self._spec.state.text_start
        for sequence, start, end in chunks:
            if (count := min(end, first) - start) > 0:
                rows = self._encoders.rows(sequence.prompt.spans[0])[start : start + count]
                places = Places([count], [start + count], [sequence.pages])
                self._run(Step("remember", decoder, rows, places))
        return [Chunk(s, max(start, first), end) for s, start, end in chunks if end > first]

    def _step(self, name: str, chunks: list[Chunk]) -> Step:
        decoder, upload, state = self._model.decoder_for(name), self._ops.upload, self._spec.state
        counts = [end - start for _, start, end in chunks]
        crossed, first = state.cross_tokens, state.text_start
        ends, pages = [chunk.end - first for chunk in chunks], [s.pages for s, _, _ in chunks]
        windows = [window_table(s, end) for s, _, end in chunks if state.window]
        token_ids = [
            token for s, start, end in chunks for token in s.token_ids[start:end] + s.draft
        ]
        positions = positions_of(chunks) - first
        tables = decoder.config.positional(positions) + decoder.token_tables(token_ids)
        adapters = [sequence.prompt.adapter for sequence, _, _ in chunks]

        def factors(adapter: str) -> Buffer:
            applies = np.array([[own == adapter] for own in adapters], np.float32)
            return upload(applies.repeat(counts, axis=0))

        return Step(
            work="logits",
            decoder=name,
            rows=decoder.placed(decoder.embed(self._integers(token_ids)), upload(positions)),
            places=Places(counts, ends, [own[first // PAGE_TOKENS :] for own in pages]),
            window_places=Places(counts, ends, windows) if windows else None,
            cross_places=Places(counts, [crossed] * len(chunks), pages) if crossed else None,
            positional=tuple(map(upload, tables)),
            adapters={adapter: factors(adapter) for adapter in sorted({*adapters} - {"", name})},
            slots=upload(_slots(chunks)) if state.slot_bytes else None,
        )

    def _inlay(self, step: Step, chunks: list[Chunk]) -> Step:
        """Writes each span's rows over the embeddings of its placeholders."""
        ops, rows, width = self._ops, step.rows, self._spec.width
        deepstack: list[Buffer] = []
        token_types = np.zeros(len(rows), np.int64)
        ahead = np.zeros((len(rows), 1), np.float32)
        row = 0
        for sequence, start, end in chunks:
            prompt, shift = sequence.prompt, row - start  # A token's row is its index + shift.
            for span in prompt.spans_in(start, end):
                first, last = max(span.start, start), min(span.end, end)
                whole = span.payload if span.modality == ROWS else self._encoders.rows(span)
                parts = ops.upload(whole[first - span.start : last - span.start]).split(width, 1)
                deepstack += [ops.zeros(*rows.shape) for _ in parts[1 + len(deepstack) :]]
                for target, part in zip([rows, *deepstack], parts, strict=False):
                    ops.copy(target[first + shift : last + shift], part)
                if span.is_two_way:
                    ahead[first + shift : last + shift, 0] = np.arange(last - first)[::-1]
            if prompt.modalities is not None:
                given = prompt.modalities[start:end]
                token_types[row : row + len(given)] = given
            if len(generated := rows[max(start, len(prompt.token_ids)) + shift : end + shift]):
                ops.copy(generated, self._model.embed_generated(generated))
            row = end + shift
        marked = token_types if token_types.any() else None
        seen = ops.upload(ahead) if ahead.any() else None
        return replace(step, deepstack=deepstack, token_types=marked, ahead=seen)

    def _pool(self, chunks: list[Chunk], rows: NDArray[np.float32]) -> Outputs:
        pooled = []
        for chunk in chunks:
            (sequence, start, end), first = chunk, chunk.sequence.prompt.pool_from
            own, rows = rows[max(0, first - start) : end - start], rows[end - start :]
            parts = self._parts.pop(sequence, []) if start > first else []
            parts += [_reduced(own, sequence.pooling)] if len(own) else []
            if not chunk.is_last:
                self._parts[sequence] = parts
                continue
            whole = _reduced(np.concatenate(parts), sequence.pooling)
            whole = whole / (end - first) if sequence.pooling == "mean" else whole
            pooled.append(whole if sequence.pooling == "alignment" else np.float32(whole[0]))
        # Alignments differ in length, so they stay a list.
        return cast(Outputs, pooled) if pooled and pooled[0].ndim > 1 else np.array(pooled)

    def _integers(self, values: list[int]) -> Buffer:
        return self._ops.upload(np.asarray(values, np.int64))


def _slots(chunks: list[Chunk]) -> NDArray[np.int64]:
    """For each row, where its recurrent state comes from and where it is saved."""
    slots, row = np.full((sum(end - start for _, start, end in chunks), 2), CONTINUED, np.int64), 0
    for sequence, start, end in chunks:
        slots[row, 0] = FRESH if sequence.slot is None else sequence.slot
        for tokens, slot in sequence.next_slots.items():
            slots[row + tokens - 1 - start, 1] = slot
        row += end - start
    return slots


def _reduced(rows: NDArray[Any], pooling: Pooling | None) -> NDArray[Any]:
    """A copy of what pooling needs of `rows`. It gives the same for rows that were reduced."""
    if pooling == "mean":
        return rows.sum(0, np.float64, keepdims=True)
    if pooling == "max":
        return rows.max(0, keepdims=True)
    return np.array(rows[:1] if pooling == "first" else rows)


class PoolingRunner:
    """Runs an `EncoderModel`. Its prompts come whole, with all their spans already encoded."""

    def __init__(self, ops: Ops, encoders: EncoderRunner) -> None:
        self._ops, self._encoders = ops, encoders

    def kind(self, chunk: Chunk) -> tuple[()]:
        return ()

    def run(self, chunks: list[Chunk]) -> Outputs:
        return np.array([self._pooled(chunk.sequence) for chunk in chunks])

    def close(self) -> None:
        pass

    def _pooled(self, sequence: Sequence) -> Output:
        parts = [self._encoders.rows(span) for span in sequence.prompt.spans]
        rows = self._ops.download(self._ops.concatenate(parts))
        pooled = rows.mean(0, np.float64) if sequence.pooling == "mean" else rows[-1]
        return np.array(pooled, np.float32)
