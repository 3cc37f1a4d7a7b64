"""bitsandbytes' 4 bits: the flattened tensor in blocks, each a table's levels times its absmax."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import gcd
from typing import Any

import numpy as np

from inlaid.ops import Codes
from inlaid.weights.coded import Array, Coded
from inlaid.weights.quantized.scheme import FLOATS, Parts, Scheme, in_groups, source_of, unpacked
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import in_blocks

OCTETS = ("U8",)
USUAL_BLOCK = 64
# NF4 and FP4 differ only in their table of levels, which is stored.
STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
# Bytes in each type that `quant_storage` can label the packed codes with.
STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}


class Nf4(Scheme):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if settings.get("load_in_8bit"):
            raise ValueError("in 8 bits")

    def outline(self, shape: Shape) -> Coded | None:
        return _coding(np.zeros(16, np.float32), shape[1], USUAL_BLOCK) if len(shape) == 2 else None

    def find(self, parts: Parts) -> list[str]:
        return [name for suffix in STATES for name in parts.prefixes(suffix)]

    def source(self, parts: Parts, name: str) -> Source:
        stored = next(name + suffix for suffix in STATES if name + suffix in parts.left)
        state = parts.read(parts.take(stored, OCTETS))
        return _source(parts, name, json.loads(state.tobytes()))


def _coding(levels: Array, inputs: int, block: int) -> Coded:
    """Blocks cross rows, so a group is the longest run that never crosses a block or a row."""
    return in_groups(levels, inputs, gcd(inputs, block))


def _source(parts: Parts, name: str, state: Mapping[str, Any]) -> Source:
    (outputs, inputs), block = state["shape"], state["blocksize"]
    weight = parts.take(name, STORAGE_BYTES)
    per_item = 2 * STORAGE_BYTES[weight.dtype]
    if weight.shape != (items := -(-outputs * inputs // per_item), 1):
        raise ValueError(f"{name} is {list(weight.shape)}, not {[items, 1]}")
    levels = parts.read(parts.take(f"{name}.quant_map", FLOATS, (16,))).astype(np.float32)
    coding = _coding(levels, inputs, block)
    absmax_at = _absmax(parts, name, state, -(-outputs * inputs // block))

    def read(first: int, end: int) -> Iterator[Codes]:
        for rows in in_blocks(first, end, inputs):
            start, stop = rows.start * inputs, rows.stop * inputs
            stored = parts.read(weight, slice(start // per_item, -(-stop // per_item)))
            pairs = stored.ravel().view(np.uint8)  # The first code of a pair is the upper one.
            codes = unpacked(pairs << 4 | pairs >> 4, 4)[start % per_item :]
            absmax = absmax_at(np.arange(start, stop, inputs // coding.groups) // block)
            yield Codes(
                codes[: stop - start].reshape(-1, inputs),
                levels,
                coding.group_of,
                absmax.reshape(-1, coding.groups),
            )

    return source_of((outputs, inputs), replace(coding, read=read))


def _absmax(
    parts: Parts, name: str, state: Mapping[str, Any], count: int
) -> Callable[[Array], Array]:
    """A function from blocks' numbers to their absmax, which double quantization codes too."""
    if "nested_offset" not in state:
        absmax = parts.take(f"{name}.absmax", FLOATS, (count,))
        return lambda blocks: parts.read(absmax)[blocks].astype(np.float32)
    size, offset = state["nested_blocksize"], state["nested_offset"]
    codes = parts.take(f"{name}.absmax", OCTETS, (count,))
    levels = parts.take(f"{name}.nested_quant_map", FLOATS, (256,))
    scales = parts.take(f"{name}.nested_absmax", FLOATS, (-(-count // size),))

    def absmax_at(blocks: Array) -> Array:
        shares = parts.read(levels).astype(np.float32)[parts.read(codes)[blocks]]
        return shares * parts.read(scales).astype(np.float32)[blocks // size] + offset

    return absmax_at
