"""A check at start of kernels that only an emulator has run, against the same sums in numpy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.ops.base import Ops
from inlaid.ops.types import CachePrecision, Heads, Matrix, Precision

EMULATED_ONLY = ("i8mm", "neon")
# Of the error's length over the result's. Each is at least twice what rounding gives.
TOLERANCES: dict[str, float] = {
    "fp32": 1e-5,
    "int16": 1e-3,
    "bf16": 6e-3,
    "int8": 3e-2,
    "int4": 0.15,
}
PRECISIONS: tuple[Precision, ...] = ("fp32", "bf16", "int16", "int8", "int4")
CACHE_PRECISIONS: tuple[CachePrecision, ...] = ("fp32", "bf16", "int16", "int8")

Case = tuple[str, str, NDArray[Any], NDArray[Any]]  # The op, its precision, result and reference.


def find_fault(ops: Ops[Any]) -> str | None:
    """Says which op is wrong, if one is."""
    random = np.random.default_rng(0)
    for op, precision, result, expected in (*_products(ops, random), *_attention(ops, random)):
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCES[precision]:
            return f"{op} in {precision} is {error:.1%} off"
    return None


def _products(ops: Ops[Any], random: np.random.Generator) -> Iterator[Case]:
    """Each number of rows takes another loop, and no size is a multiple of a tile's."""
    outputs, inputs = 70, 250
    weights = random.standard_normal((outputs, inputs), np.float32)
    for precision in PRECISIONS:
        matrix = ops.pack(Matrix(outputs, inputs, precision), [weights])
        for rows in (1, 4, 17):
            x = random.standard_normal((rows, inputs), np.float32)
            result = ops.download(ops.linear(ops.upload(x), matrix))
            yield "a linear layer", precision, result, x @ weights.T


def _attention(ops: Ops[Any], random: np.random.Generator) -> Iterator[Case]:
    tokens, size = 45, 24
    q, k, v = random.standard_normal((3, tokens, size), np.float32)
    weights = np.exp(q @ k.T / size**0.5)
    metadata, whole = ops.new_metadata(), ops.new_metadata()
    metadata.assign([tokens], [tokens], [[1, 0]])
    whole.assign([1], [tokens], [[1, 0]])

    def attended(precision: CachePrecision, causal: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        cache = ops.new_cache(Heads(1, size, precision), 2)
        ops.write_cache(None, ops.upload(k), ops.upload(v), cache, metadata)
        if not causal:
            cache = ops.compact(cache, whole)
        result = ops.attend(ops.upload(q), cache, metadata, scale=size**-0.5, causal=causal)
        seen = np.tril(weights) if causal else weights
        return ops.download(result), seen @ v / seen.sum(1, keepdims=True)

    for precision in CACHE_PRECISIONS:
        yield "attention", precision, *attended(precision, causal=True)
    yield "an encoder's attention", "int8", *attended("bf16", causal=False)
