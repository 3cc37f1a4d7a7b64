"""The layers that one process holds, with their caches. It runs steps, and knows no request."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from inlaid.layers.decoder import Batch
from inlaid.models import Model

# Recordings are kept for this many batch sizes. Making one costs about as much as an eager step.
RECORDINGS = 4


class Places(NamedTuple):
    """The arguments of `AttentionMetadata.assign`."""

    counts: Sequence[int]
    lengths: Sequence[int]
    pages: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Step:
    """A `Batch` as plain data, which can be sent to other processes."""

    # `decode` is `logits` for one generated token of each sequence. `remember` only stores rows
    # that layers attend across to.
    work: Literal["decode", "logits", "states", "remember"]
    decoder: str  # Of `Model.adapted`, if any.
    rows: Tensor
    places: Places
    window_places: Places | None = None
    cross_places: Places | None = None
    positional: tuple[Tensor, ...] = ()
    adapters: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens, 1]: 1 if it applies.
    outputs: Tensor | None = None
    modalities: Tensor | None = None
    deepstack: Sequence[Tensor] = ()

    @property
    def inputs(self) -> list[Tensor]:
        """All that changes from one decode to the next, but for the places."""
        return [self.rows, *self.positional, *self.adapters.values()]

    def moved(self, move: Callable[[Any], Any]) -> "Step":
        """With `move` applied to each tensor that belongs on the device."""
        return replace(
            self,
            rows=move(self.rows),
            positional=tuple(map(move, self.positional)),
            adapters={name: move(factor) for name, factor in self.adapters.items()},
            outputs=None if self.outputs is None else move(self.outputs),
            deepstack=list(map(move, self.deepstack)),
        )


class ModelExecutor:
    def __init__(self, model: Model, pages: int, window_pages: int) -> None:
        self._model, decoder = model, model.decoder
        self._ops = decoder.ops
        self._caches = {i: decoder.layers[i].new_cache(pages, window_pages) for i in decoder.held}
        self._layouts = self._ops.new_metadata(), self._ops.new_metadata(), self._ops.new_metadata()
        self._recordings: OrderedDict[object, tuple[Step, Callable[[], Tensor]]] = OrderedDict()

    def run(self, step: Step, pause: Callable[[], None] | None = None) -> Tensor:
        """The result is valid until the next run, and only in the process that leads."""
        all_places = step.places, step.window_places, step.cross_places
        for layout, places in zip(self._layouts, all_places, strict=True):
            if places:
                layout.assign(*places)
        return self._replay(step) if step.work == "decode" else self._compute(step, pause)

    def _compute(self, step: Step, pause: Callable[[], None] | None = None) -> Tensor:
        decoder = self._model.decoder_for(step.decoder)
        if step.work == "remember":
            for index, cache in self._caches.items():
                decoder.layers[index].remember(step.rows, self._layouts[0], cache)
            return step.rows
        batch = Batch(
            step.rows,
            *self._layouts,
            positional=step.positional,
            caches=self._caches,
            outputs=step.outputs,
            modalities=step.modalities,
            deepstack=step.deepstack,
            pause=pause,
        )
        with self._ops.adapting(step.adapters):
            return decoder.states(batch) if step.work == "states" else decoder(batch)

    def _replay(self, step: Step) -> Tensor:
        key = step.decoder, len(step.rows), *step.adapters
        if key not in self._recordings:
            self._recordings[key] = step, self._ops.record(lambda: self._compute(step))
            if len(self._recordings) > RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recorded, replay = self._recordings[key]
        for target, values in zip(recorded.inputs, step.inputs, strict=True):
            target.copy_(values)
        return replay()

    def close(self) -> None:
        self._recordings.clear()  # They refer back to this, which would keep the model alive.
