"""Tensor and pipeline parallelism: the part of a decoder that one process holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from inlaid.weights.source import Source

Cut = Literal["outputs", "inputs"]  # The axis of a matrix that tensor parallelism divides.


class Communicator(Protocol):
    """Exchanges buffers with the other processes. Each call reads or writes `x` in place."""

    def all_reduce(self, x: Any, /) -> None:
        """Sums `x` over the ranks of this stage."""

    def send(self, x: Any, process: int, /) -> None: ...

    def receive(self, x: Any, process: int, /) -> None: ...


@dataclass(frozen=True)
class Share:
    """A stage is a range of layers, and its ranks divide each layer's heads and hidden units.

    The first process is the driver: it alone has the encoders, the embeddings and the head.
    """

    ranks: int = 1
    stages: int = 1
    process: int = 0
    communicator: Communicator | None = None  # None while a model is only surveyed.

    @property
    def processes(self) -> int:
        return self.ranks * self.stages

    @property
    def rank(self) -> int:
        return self.process % self.ranks

    @property
    def stage(self) -> int:
        return self.process // self.ranks

    def of(self, size: int) -> tuple[int, int]:
        """Where this rank's part of an axis begins and ends."""
        return size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks

    def rows_of(self, source: Source) -> Source:
        return source.rows(*self.of(source.shape[0]))

    def part_of(
        self, cut: Cut, sources: tuple[Source, ...], bias: Sequence[Source], gated: bool
    ) -> tuple[tuple[Source, ...], Sequence[Source]]:
        """This rank's weights and biases of a matrix that is made of the rows of `sources`."""
        if self.ranks == 1:
            return sources, bias
        if cut == "inputs":  # The ranks' products are summed, so only the first adds the bias.
            columns = self.of(sources[0].shape[1])
            return tuple(x.columns(*columns) for x in sources), () if self.rank else bias

        def own_rows(parts: Sequence[Source]) -> tuple[Source, ...]:
            apart = parts[0].halves() if gated and len(parts) == 1 else parts
            return tuple(map(self.rows_of, apart))

        return own_rows(sources), own_rows(bias)

    def layers_by_stage(self, count: int) -> list[range]:
        """Spare layers go to later stages, since the first also holds embeddings and encoders."""
        stages = self.stages
        return [range(count * i // stages, count * (i + 1) // stages) for i in range(stages)]
