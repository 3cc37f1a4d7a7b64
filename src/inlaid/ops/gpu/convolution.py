# mypy: disable-error-code="import, no-untyped-def, no-untyped-call, untyped-decorator"
"""A short convolution over time, whose past lives in pages."""

import triton
import triton.language as tl
from torch import Tensor

from inlaid.ops.gpu.launch import block, launch
from inlaid.ops.gpu.metadata import PAGE, DeviceMetadata, own_sequence, page_of

CHANNELS = tl.constexpr(128)


def convolve(x: Tensor, weights: Tensor, state: Tensor, metadata: DeviceMetadata) -> Tensor:
    """Runs two kernels in turn, since the new state overwrites what the first rows read."""
    (taps, width), out = weights.shape, x.new_empty(x.shape)
    tile = block(metadata.most_rows, most=32)
    grid = metadata.grid(tile, triton.cdiv(width, CHANNELS.value))
    inputs = x, x.stride(0), state, metadata.address
    launch(
        _convolve, grid, *inputs, weights.contiguous(), out, WIDTH=width, KEPT=taps - 1, ROWS=tile
    )
    launch(_remember, grid, *inputs, WIDTH=width, KEPT=taps - 1, ROWS=tile)
    return out


@triton.jit
def _convolve(
    x,
    stride,
    state,
    metadata,
    weights,
    out,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
):
    first, count, length, pages = own_sequence(metadata)
    own, channels, live = _tile(count, WIDTH, ROWS)
    y = tl.load(x + (first + own) * stride + channels, live, other=0)
    for tap in range(KEPT + 1):
        source = own - KEPT + tap  # Below 0, it came in an earlier step.
        tokens = length - count + source
        earlier = (own < count) & (source < 0) & (tokens >= 0)
        places = page_of(pages, tokens, earlier) * KEPT + tokens % KEPT
        past = tl.load(state + places * WIDTH + channels, live & earlier, other=0)
        fresh = tl.load(x + (first + source) * stride + channels, live & (source >= 0), other=0)
        y += (past + fresh) * tl.load(weights + tap * WIDTH + channels, channels < WIDTH, other=0)
    tl.store(out + (first + own) * WIDTH + channels, y, live)


@triton.jit
def _remember(
    x, stride, state, metadata, WIDTH: tl.constexpr, KEPT: tl.constexpr, ROWS: tl.constexpr
):
    first, count, length, pages = own_sequence(metadata)
    own, channels, live = _tile(count, WIDTH, ROWS)
    tokens = length - count + own
    last = live & (tl.minimum(length, (tokens // PAGE + 1) * PAGE) - tokens <= KEPT)
    places = page_of(pages, tokens, own < count) * KEPT + tokens % KEPT
    inputs = tl.load(x + (first + own) * stride + channels, last)
    tl.store(state + places * WIDTH + channels, inputs, last)


@triton.jit
def _tile(count, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return own, channels, (own < count) & (channels < WIDTH)
