"""What a model asks of its checkpoint, and the strict check of a checkpoint against that."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from inlaid.ops import Buffer
from inlaid.weights.lora import Lora
from inlaid.weights.source import Shape
from inlaid.weights.tensors import FLOAT_TYPES, Stored


class Unfetched(Mapping[str, Shape]):
    """Stands for the stored tensors' shapes before the weights are fetched.

    It is empty, and notes what a family looked for, since the real answers may change the model.
    """

    def __init__(self) -> None:
        self._sought: set[str] = set()
        self._was_listed = False

    def __getitem__(self, name: str) -> Shape:
        self._sought.add(name)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        self._was_listed = True
        return iter(())

    def __len__(self) -> int:
        self._was_listed = True
        return 0

    def agrees_with(self, stored: Mapping[str, Shape]) -> bool:
        """Whether `stored` would have given the family the same answers."""
        return not self._was_listed and self._sought.isdisjoint(stored)


@dataclass
class Manifest:
    """The tensors that one run of a family's `build` asked for, and the memory that they take."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)  # Tied tensors, stored only once.
    unpadded: dict[str, Shape] = field(default_factory=dict)  # Other shapes that are accepted.
    adapted: dict[Lora, dict[str, Shape]] = field(default_factory=dict)  # Each adapter's targets.
    tables: dict[str, Buffer] = field(default_factory=dict)  # Embeddings that decoders share.
    nbytes: int = 0
    values: int = 0
    served: set[Lora] = field(default_factory=set)  # The adapters that are not merged.
    assumed: Unfetched | None = None  # Set if the run had only a config.

    def count(self, values: int, nbytes: int) -> None:
        self.values += values
        self.nbytes += nbytes

    def match(
        self, named: Sequence[tuple[str, Stored]]
    ) -> tuple[dict[str, Stored], dict[str, list[str]]]:
        """The stored tensor for each of the model's names, and all mismatches by kind of fault."""
        stored, wanted = dict(named), self.shapes
        for name, fallback in self.fallbacks.items():
            if name not in stored and fallback in stored:
                stored[name] = stored[fallback]
        return stored, {
            "missing": [name for name in wanted if name not in stored],
            "unexpected": [tensor.name for name, tensor in stored.items() if name not in wanted],
            "stored twice": [name for name, n in Counter(x[0] for x in named).items() if n > 1],
            "misshapen": [
                f"{tensor.name} is {list(tensor.shape)}, not {list(wanted[name])}"
                for name, tensor in stored.items()
                if name in wanted and tensor.shape not in (wanted[name], self.unpadded.get(name))
            ],
            "not floating point": [
                f"{x.name} is {x.dtype}" for x in stored.values() if x.dtype not in FLOAT_TYPES
            ],
        }
