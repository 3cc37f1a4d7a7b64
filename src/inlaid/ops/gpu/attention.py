# mypy: disable-error-code="import, no-untyped-def, no-untyped-call, untyped-decorator"
"""Paged attention, with a running softmax over blocks of keys."""

import triton
import triton.language as tl
from torch import Tensor

from inlaid.ops.gpu.launch import block, launch
from inlaid.ops.gpu.metadata import DeviceMetadata, own_sequence, slot_of
from inlaid.ops.types import Cache

TILE_BYTES = 16 << 10  # Of queries, keys or values. Several must fit in shared memory.
# With few queries, as in decode, the keys are split among programs until there are this many.
BUSY_PROGRAMS, MOST_SPLITS = 256, 16
# The score of an unseen key. Unlike infinity, it can be subtracted from itself.
UNSEEN = tl.constexpr(-1e30)


def attend(
    q: Tensor,
    cache: Cache,
    metadata: DeviceMetadata,
    scale: float,
    causal: bool,
    window: int,
    bias: Tensor | None,
    gain: Tensor | None,
) -> Tensor:
    kv_heads, size, _ = cache.heads
    keys, values = cache.packed
    heads = q.shape[1] // size
    group = heads // kv_heads
    key_tile = block(TILE_BYTES // (block(size) * keys.element_size()), most=64)
    query_tile = block(metadata.most_rows * group, most=key_tile)
    tiles, sequences, _ = metadata.grid(query_tile, kv_heads, per_row=group)
    splits = min(MOST_SPLITS, triton.cdiv(BUSY_PROGRAMS, sequences * kv_heads)) if tiles == 1 else 1

    parts = q.new_empty(len(q), heads, splits, size)
    masses = q.new_empty(len(q), heads, splits)
    launch(
        _attend,
        (tiles, sequences, kv_heads * splits),
        *(q, q.stride(0), keys, values, metadata.address, scale),
        *(None if extra is None else extra.contiguous() for extra in (bias, gain)),
        *(parts, masses),
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        CAUSAL=causal,
        WINDOW=window,
        EXTENT=0 if bias is None else bias.shape[1] // heads,
        QUERIES=query_tile,
        KEYS=key_tile,
        CHANNELS=block(size),
        num_stages=2,
    )
    if splits > 1:
        parts = (parts * masses.softmax(2)[..., None]).sum(2)
    return parts.view(q.shape)


@triton.jit
def _attend(
    q,
    q_stride,
    keys,
    values,
    metadata,
    scale,
    bias,
    gain,
    parts,
    masses,  # The logarithm of each part's softmax denominator.
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    EXTENT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """A query is one head of one row. A tile's queries share a key head, which is read once."""
    first, count, length, pages = own_sequence(metadata)
    start = tl.program_id(0) * QUERIES
    if start >= count * GROUP:
        return
    kv_head, split = tl.program_id(2) % KV_HEADS, tl.program_id(2) // KV_HEADS
    splits = tl.num_programs(2) // KV_HEADS

    queries = start + tl.arange(0, QUERIES)
    live = queries < count * GROUP
    rows, heads = first + queries // GROUP, kv_head * GROUP + queries % GROUP
    numbers = rows * (KV_HEADS * GROUP) + heads
    positions = length - count + queries // GROUP
    channels = tl.arange(0, CHANNELS)[None, :]
    inside = channels < SIZE
    x = tl.load(q + (rows * q_stride + heads * SIZE)[:, None] + channels, live[:, None] & inside, 0)
    x = x.to(keys.dtype.element_ty)
    if gain is not None:
        gains = tl.load(gain + rows, live, other=1)[:, None]

    # Nothing outside these is read: pages there may be another sequence's, or hold NaN.
    begin, end = 0, length
    if CAUSAL:
        end = tl.minimum(length, length - count + (start + QUERIES - 1) // GROUP + 1)
        if WINDOW:
            begin = tl.maximum(0, length - count + start // GROUP - WINDOW + 1)

    peak = tl.full([QUERIES], UNSEEN, tl.float32)
    total = tl.full([QUERIES], 0, tl.float32)
    mixed = tl.full([QUERIES, CHANNELS], 0, tl.float32)
    for offset in range(begin + split * KEYS, end, splits * KEYS):
        tokens = offset + tl.arange(0, KEYS)
        stored = tokens < end
        places = ((slot_of(pages, tokens, stored) * KV_HEADS + kv_head) * SIZE)[:, None] + channels
        k = tl.load(keys + places, stored[:, None] & inside, other=0)
        scores = tl.dot(x, tl.trans(k), input_precision="ieee") * scale
        seen = live[:, None] & stored[None, :]
        if CAUSAL:
            back = positions[:, None] - tokens[None, :]
            seen &= back >= 0
            if WINDOW:
                seen &= back < WINDOW
            if EXTENT:
                scores += tl.load(
                    bias + numbers[:, None] * EXTENT + back, seen & (back < EXTENT), 0
                )
        elif EXTENT:
            column = positions[:, None] - tokens[None, :] + EXTENT // 2
            is_near = seen & (column >= 0) & (column < EXTENT)
            scores += tl.load(bias + heads[:, None] * EXTENT + column, is_near, 0)
        if gain is not None:
            scores *= gains

        higher = tl.maximum(peak, tl.max(tl.where(seen, scores, UNSEEN), 1))
        weights = tl.exp(tl.where(seen, scores - higher[:, None], UNSEEN))
        fading = tl.exp(peak - higher)
        v = tl.load(values + places, stored[:, None] & inside, other=0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")
        total = total * fading + tl.sum(weights, 1)
        peak = higher

    total = tl.where(total == 0, 1, total)  # A split may see no key.
    own = numbers * splits + split
    tl.store(parts + own[:, None] * SIZE + channels, mixed / total[:, None], live[:, None] & inside)
    tl.store(masses + own, peak + tl.log(total), live)
