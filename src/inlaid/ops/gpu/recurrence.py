# mypy: disable-error-code="import, no-untyped-def, no-untyped-call, untyped-decorator"
"""The gated delta rule, token by token, with each head's matrix in registers.

The host never reads the slots, so the grids depend on the number of rows alone. No slot is both
read and written in a step, so programs may run in any order.
"""

import triton
import triton.language as tl
from torch import Tensor

from inlaid.ops import types
from inlaid.ops.delta_rule import decays_and_betas
from inlaid.ops.gpu.launch import block, launch

CONTINUED, FRESH = tl.constexpr(types.CONTINUED), tl.constexpr(types.FRESH)
CHANNELS = tl.constexpr(1024)  # That one program convolves.
COLUMNS = tl.constexpr(32)  # That one program keeps of a matrix. Columns are independent.


def delta_rule(
    x: Tensor, gates: Tensor, rule: types.DeltaRule[Tensor], state: Tensor, slots: Tensor
) -> Tensor:
    """`[rows, value heads, value size]`, before the norm and its gate.

    A slot holds the heads' matrices, and then the convolution's last inputs, oldest first.
    """
    rows, heads, size, slots = len(x), rule.value_heads, rule.value_size, slots.contiguous()
    mixed, out = x.new_empty(rows, rule.channels), x.new_empty(rows, heads, size)
    past = state[:, heads * rule.key_size * size :]
    launch(
        _mix,
        (rows, triton.cdiv(rule.channels, CHANNELS.value)),
        *(x, x.stride(0), rule.filters.contiguous(), past, past.stride(0), slots, mixed),
        WIDTH=rule.channels,
        KEPT=len(rule.filters) - 1,
    )
    launch(
        _recur,
        (rows, heads, triton.cdiv(size, COLUMNS.value)),
        *(mixed, *decays_and_betas(gates, rule), state, state.stride(0), slots, out),
        KEY_HEADS=rule.key_heads,
        HEADS=heads,
        KEY_SIZE=rule.key_size,
        SIZE=size,
        KEYS=block(rule.key_size),
    )
    return out


@triton.jit
def _mix(x, stride, filters, past, slot_size, slots, out, WIDTH: tl.constexpr, KEPT: tl.constexpr):
    """One row's convolution and SiLU. If the row fills a slot, its last inputs go there."""
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < WIDTH
    target = tl.load(slots + 2 * row + 1)

    # `at` walks back to the sequence's first row. From there, `behind` counts on into its slot.
    at, behind = row, 0
    y = tl.full([CHANNELS], 0, tl.float32)
    for back in tl.static_range(KEPT + 1):
        source = tl.load(slots + 2 * at)
        saved = past + source * slot_size + (KEPT - behind) * WIDTH + channels
        inputs = tl.load(saved, inside & (behind > 0) & (source >= 0), other=0)
        inputs += tl.load(x + at * stride + channels, inside & (behind == 0), other=0)
        y += inputs * tl.load(filters + (KEPT - back) * WIDTH + channels, inside, other=0)
        if back < KEPT:
            place = past + target * slot_size + (KEPT - 1 - back) * WIDTH + channels
            tl.store(place, inputs, inside & (target >= 0))
        at -= (source == CONTINUED).to(tl.int64)
        behind += (source != CONTINUED).to(tl.int32)
    tl.store(out + row * WIDTH + channels, y * tl.sigmoid(y), inside)


@triton.jit
def _recur(
    mixed,
    decays,
    betas,
    state,
    slot_size,
    slots,
    out,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The program of a sequence's first row runs all its rows. The other rows' do nothing."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = tl.load(slots + 2 * row)
    if source == CONTINUED:
        return
    keys, columns = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_column = keys < KEY_SIZE, columns < SIZE
    inside = is_key[:, None] & is_column[None, :]
    cells = state + (head * KEY_SIZE + keys[:, None]) * SIZE + columns[None, :]
    memory = tl.load(cells + source * slot_size, inside & (source >= 0), other=0)

    keyed: tl.constexpr = KEY_HEADS * KEY_SIZE  # The width of a row's queries, and of its keys.
    own_keys = head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
    goes_on = source != CONTINUED
    while goes_on:
        inputs, number = mixed + row * (2 * keyed + HEADS * SIZE), row * HEADS + head
        q = _unit(tl.load(inputs + own_keys, is_key, other=0)) * KEY_SIZE**-0.5
        k = _unit(tl.load(inputs + keyed + own_keys, is_key, other=0))[:, None]
        v = tl.load(inputs + 2 * keyed + head * SIZE + columns, is_column, other=0)
        memory *= tl.load(decays + number)
        memory += k * (tl.load(betas + number) * (v - tl.sum(k * memory, 0)))[None, :]
        tl.store(out + number * SIZE + columns, tl.sum(q[:, None] * memory, 0), is_column)
        target = tl.load(slots + 2 * row + 1)
        if target >= 0:
            tl.store(cells + target * slot_size, memory, inside)
        row += 1
        goes_on = tl.load(slots + 2 * row, row < tl.num_programs(0), other=FRESH) == CONTINUED


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)
