"""How LoRA adapters apply to one part of a model: merged into its tensors, or kept beside them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from inlaid.weights.lora import Lora, fused_factors
from inlaid.weights.manifest import Manifest
from inlaid.weights.source import Factors, Source


@dataclass(frozen=True)
class Adaptation:
    """Applies adapters to sources, and notes in the manifest which tensors they may target."""

    merged: Lora | None = None
    served: Mapping[str, Lora] = field(default_factory=dict)  # By the names that requests use.
    changes_tables: bool = False  # Whether `merged` may change embedding tables too.

    def of_tensor(self, name: str, source: Source, manifest: Manifest) -> Source:
        """A stored tensor, adapted. Served adapters may target it only as part of a matrix."""
        if self.merged:
            return self.of_part(name, source, manifest)
        if self.served and len(source.shape) > 1:
            return replace(source, name=name, updates=self._factors(name))
        return source

    def of_part(self, name: str, source: Source, manifest: Manifest) -> Source:
        """Some rows of a stored matrix, which adapters know as the tensor `name`."""
        for lora in [self.merged] if self.merged else self.served.values():
            manifest.adapted[lora][name] = source.shape
        if self.merged:
            return self.merged.merged(name, source)
        return replace(source, updates={**source.updates, **self._factors(name)})

    def of_matrix(
        self, sources: Sequence[Source], manifest: Manifest
    ) -> Iterator[tuple[str, list[Source], list[Source]]]:
        """Each served adapter that changes the matrix of `sources`, with the rows of A and of B."""
        for name, lora in self.served.items():
            manifest.adapted[lora] |= {x.name: manifest.shapes[x.name] for x in sources if x.name}
            if factors := fused_factors(name, sources):
                yield name, *factors

    def _factors(self, name: str) -> dict[str, Factors]:
        return {key: x for key, lora in self.served.items() if (x := lora.factors(name))}
