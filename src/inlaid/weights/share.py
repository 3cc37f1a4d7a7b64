"""One process's part of a decoder that several hold."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Communicator(Protocol):
    """To the other processes. Each call changes or reads its tensor in place."""

    def all_reduce(self, x: Tensor, /) -> None:
        """Sums it over the ranks of this stage."""

    def send(self, x: Tensor, process: int, /) -> None: ...

    def receive(self, x: Tensor, process: int, /) -> None: ...


@dataclass(frozen=True)
class Share:
    """A stage is a range of layers, and its ranks divide each layer's heads and hidden units.

    The first process leads: it alone has the encoders, the embeddings and the head.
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

    def layers_by_stage(self, count: int) -> list[range]:
        """Later stages get the odd ones, since the first has more to hold."""
        stages = self.stages
        return [range(count * i // stages, count * (i + 1) // stages) for i in range(stages)]
