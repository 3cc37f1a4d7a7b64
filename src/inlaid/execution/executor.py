"""Runs steps on the layers and caches that one process holds. It knows nothing of requests."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.decoder import Batch
from inlaid.models import Model
from inlaid.ops import Buffer, Cache

# A recording is made for each number of rows, at about the cost of an eager step. It keeps its
# buffers, so the latest are kept up to this many rows in all. That holds every size from 1 to 16.
RECORDED_ROWS = 256
RECORDINGS = 32


class Places(NamedTuple):
    """The arguments of `AttentionMetadata.assign`."""

    counts: Sequence[int]
    lengths: Sequence[int]
    pages: Sequence[Sequence[int]]

    def of_last_rows(self, sequences: Sequence[int]) -> "Places":
        lengths, pages = [self.lengths[i] for i in sequences], [self.pages[i] for i in sequences]
        return Places([1] * len(sequences), lengths, pages)


@dataclass(frozen=True)
class Step:
    """A `Batch` as plain data, which can be sent to other processes."""

    # `decode` is `logits` for every row: a generated token of each sequence, and its draft.
    # `remember` only writes encoder rows' keys to the cache, for cross-attention.
    work: Literal["decode", "logits", "states", "alignment", "remember"]
    decoder: str  # A key of `Model.adapted`, or "".
    rows: Buffer
    places: Places
    window_places: Places | None = None
    cross_places: Places | None = None
    positional: tuple[Buffer, ...] = ()
    adapters: Mapping[str, Buffer] = field(default_factory=dict)  # [tokens, 1]: 1 if it applies.
    outputs: Buffer | None = None
    token_types: NDArray[np.int64] | None = None
    deepstack: Sequence[Buffer] = ()
    ending: Sequence[int] = ()  # The sequences whose last rows are the `outputs`.
    slots: Buffer | None = None
    ahead: Buffer | None = None
    states: Buffer | None = None  # Only where one process holds the model.

    @property
    def inputs(self) -> list[Buffer]:
        """The buffers whose values change from one decode step to the next."""
        slots = [] if self.slots is None else [self.slots]
        return [self.rows, *self.positional, *self.adapters.values(), *slots]

    def moved(self, move: Callable[[Any], Any]) -> "Step":
        """The same step, with `move` applied to each of its buffers."""
        return replace(
            self,
            rows=move(self.rows),
            positional=tuple(map(move, self.positional)),
            adapters={name: move(factor) for name, factor in self.adapters.items()},
            outputs=None if self.outputs is None else move(self.outputs),
            deepstack=list(map(move, self.deepstack)),
            slots=None if self.slots is None else move(self.slots),
            ahead=None if self.ahead is None else move(self.ahead),
        )


class ModelExecutor:
    def __init__(self, model: Model, pages: int, window_pages: int, slots: int = 0) -> None:
        self._model, decoder = model, model.decoder
        self.ops = decoder.ops
        sizes = (pages, window_pages, slots) if slots else (pages, window_pages)
        self._caches = {i: decoder.layers[i].new_cache(*sizes) for i in decoder.held}
        self._metadata = self.ops.new_metadata(), self.ops.new_metadata(), self.ops.new_metadata()
        self._output_metadata = self.ops.new_metadata(), self.ops.new_metadata()
        self._recordings: OrderedDict[object, tuple[Step, Callable[[], Buffer]]] = OrderedDict()

    def run(self, step: Step, pause: Callable[[], None] | None = None) -> Buffer:
        """The result is valid until the next run, and only in the first process."""
        all_places = step.places, step.window_places, step.cross_places
        for metadata, places in zip(self._metadata, all_places, strict=True):
            if places:
                metadata.assign(*places)
        if step.ending and self._model.decoder.attends_for_outputs:
            for metadata, places in zip(self._output_metadata, all_places, strict=False):
                if places:
                    metadata.assign(*places.of_last_rows(step.ending))
        return self._replay(step) if step.work == "decode" else self._compute(step, pause)

    def prefault(self, page: int) -> None:
        """Readies a page that was never used, in the layers that keep whole sequences."""
        for index, cache in self._caches.items():
            if isinstance(cache, Cache) and not self._model.decoder.layers[index].attention.window:
                self.ops.prefault(cache, page)

    def _compute(self, step: Step, pause: Callable[[], None] | None = None) -> Buffer:
        decoder = self._model.decoder_for(step.decoder)
        if step.work == "remember":
            for index, cache in self._caches.items():
                decoder.layers[index].remember(step.rows, self._metadata[0], cache)
            return step.rows
        batch = Batch(
            step.rows,
            *self._metadata,
            positional=step.positional,
            caches=self._caches,
            outputs=step.outputs,
            token_types=step.token_types,
            deepstack=step.deepstack,
            pause=pause,
            slots=step.slots,
            ahead=step.ahead,
            states=step.states,
            output_metadata=self._output_metadata,
            ops=self.ops,
        )
        with self.ops.adapting(step.adapters):
            if step.work == "decode" and decoder.has_separate_head:
                return decoder.head_rows(batch)
            if step.work == "alignment":
                return decoder.alignment(batch)
            return decoder.states(batch) if step.work == "states" else decoder(batch)

    def _replay(self, step: Step) -> Buffer:
        key = step.decoder, len(step.rows), *step.adapters
        if key not in self._recordings:
            self._recordings[key] = step, self.ops.record(lambda: self._compute(step))
            while len(self._recordings) > RECORDINGS or self._recorded_rows() > RECORDED_ROWS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recorded, replay = self._recordings[key]
        for target, values in zip(recorded.inputs, step.inputs, strict=True):
            self.ops.copy(target, values)
        decoder = self._model.decoder_for(step.decoder)
        if not decoder.has_separate_head:
            return replay()
        rows = replay()
        # The head is not recorded, or each recording would keep rows as wide as the vocabulary.
        with self.ops.adapting(step.adapters):
            return decoder.logits(rows)

    def _recorded_rows(self) -> int:
        return sum(len(step.rows) for step, _ in self._recordings.values())

    def close(self) -> None:
        self._recordings.clear()  # They refer back to this, which would keep the model alive.
