"""The tensors that stay outside the compiled models: the embedding table, and LoRA matrices."""

from collections.abc import Mapping
from math import prod
from pathlib import Path

import numpy as np

from inlaid.errors import CheckpointError, one_line
from inlaid.npu.session import Array, Port

# In the order of an adapter's file. B holds the scale.
LORA_INPUTS = [
    f"lora_{module}_proj_{side}"
    for module in ("q", "k", "v", "o", "gate", "up", "down")
    for side in "ab"
]


def map_table(path: Path, rows: int | None, width: int) -> Array:
    """Maps the embedding table, [rows, width], from headerless bf16 or from an .npy file."""
    if path.suffix.lower() != ".npy":
        return _map_bfloat16(path, "embedding table", rows, width)
    try:
        table = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read embedding table {path}: {one_line(error)}") from None
    if table.dtype.kind != "f" or table.ndim != 2 or table.shape != (rows or len(table), width):
        raise CheckpointError(
            f"embedding table {path} is {table.dtype} {list(table.shape)}, the wrong size or type "
            f"for {rows or 'its'} rows of {width} floats; is it this model's?"
        )
    return table


def map_adapter(path: Path, ports: Mapping[str, Port]) -> dict[str, Array]:
    """Maps one layer's LoRA file into the arrays that its ports take."""
    shapes = {name: ports[name].shape for name in LORA_INPUTS if name in ports}
    ends = np.cumsum([prod(shape) for shape in shapes.values()])
    parts = np.split(_map_bfloat16(path, "adapter", 1, int(ends[-1]))[0], ends[:-1])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def _map_bfloat16(path: Path, role: str, rows: int | None, width: int) -> Array:
    from ml_dtypes import bfloat16  # It comes with axengine, whose absence is the better error.

    try:
        size = path.stat().st_size
        rows = rows or max(1, size // (2 * width))
        if size != 2 * rows * width:
            raise CheckpointError(
                f"{role} {path} has the wrong size: {size:,} bytes, where {rows} x {width} bf16 "
                f"values take {2 * rows * width:,}; is it complete, and this model's?"
            )
        return np.memmap(path, bfloat16, "r", shape=(rows, width))
    except OSError as error:
        raise CheckpointError(f"cannot read {role} {path}: {error.strerror}") from None
