"""The gated delta rule in plain torch, token by token. The kernels are held to it."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.ops.types import CONTINUED, FRESH, DeltaRule


def delta_rule(
    x: Tensor, gates: Tensor, rule: DeltaRule[Tensor], state: Tensor, slots: list[list[int]]
) -> Tensor:
    """`[rows, value heads, value size]`, before the norm and its gate."""
    sources, targets = zip(*slots, strict=True)
    starts = [row for row, source in enumerate(sources) if source != CONTINUED]
    kept, heads = len(rule.filters) - 1, rule.value_heads
    sizes = [heads * rule.key_size * rule.value_size, kept * rule.channels]
    decays, betas = decays_and_betas(gates, rule)

    outputs = []
    for first, end in pairwise([*starts, len(x)]):
        saved = (
            state.new_zeros(state.shape[1]) if sources[first] == FRESH else state[sources[first]]
        )
        memory, past = saved[: sum(sizes)].split(sizes)
        memory = memory.view(heads, rule.key_size, rule.value_size)
        inputs = torch.cat([past.view(kept, -1), x[first:end, : rule.channels]])
        q, k, v = _heads(F.silu((inputs.unfold(0, kept + 1, 1) * rule.filters.T).sum(2)), rule)
        for token, row in enumerate(range(first, end)):
            memory = memory * decays[row, :, None, None]
            delta = betas[row, :, None, None] * (v[token] - k[token] @ memory)
            memory = memory + k[token].mT * delta
            outputs.append((q[token] @ memory)[:, 0])
            if targets[row] >= 0:
                recent = inputs[token + 1 : token + 1 + kept]
                state[targets[row], : sum(sizes)] = torch.cat([memory.flatten(), recent.flatten()])
    return torch.stack(outputs)


def decays_and_betas(gates: Tensor, rule: DeltaRule[Tensor]) -> tuple[Tensor, Tensor]:
    """How much of its matrix a head keeps, and how strongly it writes. Each is `[rows, heads]`."""
    a, b = gates.chunk(2, dim=1)
    return torch.exp(-rule.rates * F.softplus(a)), b.sigmoid()


def _heads(mixed: Tensor, rule: DeltaRule[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each `[tokens, value heads, 1, size]`."""
    keyed = mixed[:, : 2 * rule.key_heads * rule.key_size]
    unit = keyed.unflatten(1, (-1, 1, rule.key_size))
    unit = unit * torch.rsqrt(unit.square().sum(-1, keepdim=True) + 1e-6)
    q, k = unit.repeat_interleave(rule.value_heads // rule.key_heads, dim=1).chunk(2, dim=1)
    v = mixed[:, keyed.shape[1] :].unflatten(1, (-1, 1, rule.value_size))
    return q * rule.key_size**-0.5, k, v
