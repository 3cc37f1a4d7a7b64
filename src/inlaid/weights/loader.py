"""The strict streaming loader.

A family's `build` asks `Weights` for each tensor, and runs twice. The first run, the survey, needs
only the config: it gets placeholders, and yields the manifest from which memory is planned. The
second reads the tensors, once the checkpoint is known to hold exactly those of the manifest.

A checkpoint in another layout than the config implied is surveyed again, with its tensors' names.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from inlaid.errors import CheckpointError
from inlaid.ops import Ops, Precision
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.lora.pairing import Base
from inlaid.weights.manifest import Manifest, Unfetched
from inlaid.weights.quantized import Scheme, tensor_files
from inlaid.weights.reader import Reader
from inlaid.weights.source import Source
from inlaid.weights.store import Store
from inlaid.weights.tensors import Tensors
from inlaid.weights.view import Weights

if TYPE_CHECKING:
    from inlaid.weights.cache import WeightCache

T = TypeVar("T")


def survey(
    build: Callable[[Weights], T],
    ops: Ops,
    precisions: Mapping[str, Precision],
    scheme: Scheme | None = None,
) -> tuple[T, Manifest]:
    """A model without weights, and its manifest, from the config alone."""
    manifest = Manifest(assumed=(stored := Unfetched()))
    return build(Weights(ops, precisions, manifest, stored=stored, scheme=scheme)), manifest


def load(
    build: Callable[[Weights], T],
    ops: Ops,
    precisions: Mapping[str, Precision],
    checkpoint: Checkpoint,
    rename: Callable[[str], str | None],
    files: Tensors | None = None,
    manifest: Manifest | None = None,
    cache: "WeightCache | None" = None,
) -> T:
    """`rename` takes a stored name to the one that `build` uses, or to None to skip the tensor.
    `manifest` is what `survey` gave for the same `build`, which then need not be surveyed again."""
    files = files or tensor_files(checkpoint)
    named = [(name, tensor) for tensor in files.tensors if (name := rename(tensor.name))]
    shapes = {name: tensor.shape for name, tensor in named}
    if manifest is None or manifest.assumed is None or not manifest.assumed.agrees_with(shapes):
        build(Weights(ops, precisions, manifest := Manifest(), stored=shapes))

    named = [(name, x) for name, x in named if name in manifest.shapes or not files.is_filler(x)]
    stored, faults = manifest.match(named)
    _refuse(f"model {checkpoint.name!r} do not fit its config", faults)
    base = Base(
        {name: Source(x.shape, partial(files.blocks, x)) for name, x in stored.items()},
        manifest.fallbacks | {tied: name for name, tied in manifest.fallbacks.items()},
    )
    with np.errstate(all="ignore"):  # A weight that is not finite fails the requests it reaches.
        for lora, wanted in manifest.adapted.items():
            faults = lora.match(wanted, rename, base, merges=lora not in manifest.served)
            _refuse(f"adapter {lora.name!r} do not fit the model", faults)
        reader = Reader(files, stored, manifest.values)

        def build_from(store: Store) -> T:
            return build(Weights(ops, precisions, Manifest(), reader, shapes, store=store))

        model = cache.load(build_from, manifest.nbytes) if cache else build_from(Store())
    reader.finish()
    return model


def _refuse(misfit: str, faults: Mapping[str, list[str]]) -> None:
    if summaries := [f"{kind}: {_first_few(names)}" for kind, names in faults.items() if names]:
        raise CheckpointError(f"the tensors of {misfit}; {'; '.join(summaries)}")


def _first_few(names: list[str], few: int = 3) -> str:
    return ", ".join(names[:few]) + (f" and {len(names) - few} more" if len(names) > few else "")
