"""The strict streaming loader.

A model is built twice by the same code, which asks `Weights` for what it needs. The survey hands
out empty stand-ins and notes names, shapes and sizes, from the config alone. Only when the
checkpoint is known to hold exactly those tensors does the second build read them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torch import Tensor

from inlaid import cancellation, progress
from inlaid.errors import CheckpointError
from inlaid.ops import Codes, Ops, Precision
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.coded import Coded
from inlaid.weights.lora_pairing import Base
from inlaid.weights.quantized import Scheme, tensor_files
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import FLOAT_TYPES, Stored, Tensors
from inlaid.weights.view import Manifest, Weights

T = TypeVar("T")
Block = TypeVar("Block", Tensor, Codes)


def survey(
    build: Callable[[Weights], T],
    ops: Ops,
    precisions: Mapping[str, Precision],
    scheme: Scheme | None = None,
) -> tuple[T, Manifest]:
    """A model without weights, and what it will ask for."""
    manifest = Manifest()
    return build(Weights(ops, precisions, manifest, scheme=scheme)), manifest


def load(
    build: Callable[[Weights], T],
    ops: Ops,
    precisions: Mapping[str, Precision],
    checkpoint: Checkpoint,
    rename: Callable[[str], str | None],
    files: Tensors | None = None,
) -> T:
    """`rename` takes a stored name to the one that `build` uses, or to None to skip the tensor."""
    files, manifest = files or tensor_files(checkpoint), Manifest()
    renamed = [(name, tensor) for tensor in files.tensors if (name := rename(tensor.name))]
    shapes = {name: tensor.shape for name, tensor in renamed}
    build(Weights(ops, precisions, manifest, stored=shapes))
    renamed = [(n, x) for n, x in renamed if n in manifest.shapes or not files.is_filler(x)]
    stored = _match(checkpoint, manifest, renamed)
    base = Base(
        {name: Source(x.shape, partial(files.blocks, x)) for name, x in stored.items()},
        manifest.fallbacks | {tied: name for name, tied in manifest.fallbacks.items()},
    )
    for lora, wanted in manifest.adapted.items():
        faults = lora.match(wanted, rename, base, merges=lora not in manifest.served)
        _refuse(f"adapter {lora.name!r} do not fit the model", faults)
    report = progress.callback.get()
    done, total = 0, manifest.values

    def reported(blocks: Iterator[Block]) -> Iterator[Block]:
        nonlocal done
        for block in blocks:
            cancellation.check()
            yield block
            done += (block.codes if isinstance(block, Codes) else block).numel()
            report("Loading", min(done, total), total)

    def read(name: str, first: int, end: int) -> Iterator[Tensor]:
        return reported(files.blocks(stored[name], first, end))

    def coded(name: str, _: Shape) -> Coded | None:
        if (found := files.coded(stored[name])) is None:
            return None
        return replace(found, read=lambda first, end: reported(found.read(first, end)))

    model = build(Weights(ops, precisions, Manifest(), read, shapes, coded))
    if done < total:
        report("Loading", total, total)
    return model


def _match(
    checkpoint: Checkpoint, manifest: Manifest, renamed: list[tuple[str, Stored]]
) -> dict[str, Stored]:
    stored = dict(renamed)
    for name, fallback in manifest.fallbacks.items():
        if name not in stored and fallback in stored:
            stored[name] = stored[fallback]

    wanted = manifest.shapes
    faults = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [tensor.name for name, tensor in stored.items() if name not in wanted],
        "stored twice": [name for name, n in Counter(name for name, _ in renamed).items() if n > 1],
        "misshapen": [
            f"{tensor.name} is {list(tensor.shape)}, not {list(wanted[name])}"
            for name, tensor in stored.items()
            if name in wanted and tensor.shape not in (wanted[name], manifest.unpadded.get(name))
        ],
        "not floating point": [
            f"{tensor.name} is {tensor.dtype}"
            for tensor in stored.values()
            if tensor.dtype not in FLOAT_TYPES.values()
        ],
    }
    _refuse(f"model {checkpoint.name!r} do not fit its config", faults)
    return stored


def _refuse(misfit: str, faults: Mapping[str, list[str]]) -> None:
    if summaries := [f"{kind}: {_first_few(names)}" for kind, names in faults.items() if names]:
        raise CheckpointError(f"the tensors of {misfit}; {'; '.join(summaries)}")


def _first_few(names: list[str], few: int = 3) -> str:
    return ", ".join(names[:few]) + (f" and {len(names) - few} more" if len(names) > few else "")
