# mypy: disable-error-code="import, no-untyped-def, no-untyped-call, untyped-decorator"
"""Rotates queries and keys, and puts keys and values in their pages, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from inlaid.ops.gpu.launch import block, launch
from inlaid.ops.gpu.metadata import DeviceMetadata, own_sequence, slot_of
from inlaid.ops.types import Cache, Rotation


def write(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    cache: Cache,
    metadata: DeviceMetadata,
    rotation: Rotation[Tensor] | None,
) -> None:
    kv_heads, size, _ = cache.heads
    cos, sin = (table.contiguous() for table in rotation) if rotation else (None, None)
    tile = block(metadata.most_rows, most=64)
    launch(
        _write,
        metadata.grid(tile, kv_heads),
        *(q, 0 if q is None else q.stride(0), k, k.stride(0), v, v.stride(0)),
        *(cos, sin, *cache.packed, metadata.address),
        GROUP=0 if q is None else q.shape[1] // k.shape[1],
        SIZE=size,
        ROWS=tile,
        PAIRS=block(triton.cdiv(size, 2)),
    )


@triton.jit
def _write(
    q,
    q_stride,
    k,
    k_stride,
    v,
    v_stride,
    cos,
    sin,
    keys,
    values,
    metadata,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
):
    first, count, length, pages = own_sequence(metadata)
    if tl.program_id(0) * ROWS >= count:
        return
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, live, head = first + own, own < count, tl.program_id(2)
    places = (slot_of(pages, length - count + own, live) * tl.num_programs(2) + head) * SIZE

    _move(k + rows * k_stride + head * SIZE, keys + places, cos, sin, rows, live, SIZE, PAIRS)
    _move(v + rows * v_stride + head * SIZE, values + places, None, None, rows, live, SIZE, PAIRS)
    if q is not None:
        for member in range(GROUP):
            query = q + rows * q_stride + (head * GROUP + member) * SIZE
            _move(query, query, cos, sin, rows, live, SIZE, PAIRS)


@triton.jit
def _move(source, target, cos, sin, rows, live, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """Copies one head of each row, and rotates its two halves if `cos` is given.

    If `SIZE` is odd, the first half is the longer.
    """
    half: tl.constexpr = (SIZE + 1) // 2
    pairs = tl.arange(0, PAIRS)[None, :]
    in_a, in_b = live & (pairs < half), live & (pairs < SIZE - half)
    a, b = tl.load(source + pairs, in_a), tl.load(source + half + pairs, in_b)
    if cos is not None:
        c, s = tl.load(cos + rows * half + pairs, in_a), tl.load(sin + rows * half + pairs, in_a)
        a, b = a * c - b * s, b * c + a * s
    tl.store(target + pairs, a, in_a)
    tl.store(target + half + pairs, b, in_b)
