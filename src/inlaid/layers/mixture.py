"""The shared mixture of experts. A family says where its tensors are, and how it routes."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from inlaid.layers.decoder import Batch
from inlaid.layers.feedforward import Feedforward, Ranks
from inlaid.ops import Buffer, Experts, Matrix, Norm
from inlaid.weights import Source, Weights


class Bank:
    """A router and its experts."""

    def __init__(
        self,
        weights: Weights,
        router: Source,
        ups: Sequence[Sequence[Source]],
        downs: Sequence[Source],
        **rule: Any,
    ) -> None:
        """An entry of `ups` is an expert's gate rows and up rows, in one part or two. `rule` is
        the rest of `Experts`."""
        self.ops, self.ranks = weights.ops, Ranks(weights)
        weights = weights.merged_only()
        self.router = weights.exact().pack(router)  # Rounding could change which expert runs.
        # A bank multiplies in one type, even if it was published in several.
        if any(source.coded for source in chain(*ups, downs)):
            weights = weights.floating()
        self.experts = experts = Experts(
            up=[weights.column_parallel().pack(*parts, gated=True) for parts in ups],
            down=[weights.row_parallel().pack(rows) for rows in downs],
            **rule,
        )
        pair_floats = experts.up[0].outputs + 2 * self.router.inputs
        self.working_floats = (experts.chosen + experts.shared) * pair_floats

    def partial(
        self, x: Buffer, norm: Norm, residual: Buffer | None, router_norm: Norm | None = None
    ) -> Buffer:
        logits = self.ops.linear(x, self.router, norm=router_norm or norm)
        return self.ops.experts(x, logits, self.experts, norm=norm, residual=residual)

    def __call__(self, x: Buffer, norm: Norm, router_norm: Norm | None = None) -> Buffer:
        return self.ranks.all_reduce(self.partial(x, norm, None, router_norm))


class Mixture:
    """A token uses the bank of its modality, and the `shared` MLP: unweighted, or times the
    sigmoid of `shared_gate`."""

    def __init__(
        self,
        norm: Norm,
        banks: Sequence[Bank],
        shared: Feedforward | None = None,
        shared_gate: Matrix | None = None,
    ) -> None:
        self.norm = norm
        self.banks = banks
        self.shared, self.shared_gate = shared, shared_gate
        self.ranks = banks[0].ranks
        self.working_floats = max(bank.working_floats for bank in banks)

    def __call__(self, x: Buffer, batch: Batch) -> Buffer:
        y = self.ranks.once(x)
        if self.shared and self.shared_gate:
            logit = batch.ops.linear(x, self.shared_gate, norm=self.norm)
            y = batch.ops.gate(self.shared.partial(x, self.norm, None), logit, y)
        elif self.shared:
            y = self.shared.partial(x, self.norm, y)
        if batch.token_types is None:
            return self.ranks.all_reduce(self.banks[0].partial(x, self.norm, y))
        ops = batch.ops
        out = ops.empty(*x.shape)
        for modality, bank in enumerate(self.banks):
            if len(found := np.flatnonzero(batch.token_types == modality)):
                rows = ops.upload(found)
                residual = None if y is None else ops.gather(y, rows)
                ops.scatter(out, rows, bank.partial(ops.gather(x, rows), self.norm, residual))
        return self.ranks.all_reduce(out)


def stored_experts(
    weights: Weights, count: int, width: int, hidden: int, packed: bool
) -> tuple[list[list[Source]], list[Source]]:
    """A `Bank`'s `ups` and `downs`, from experts that are stored one by one, or in two tensors with
    their last axes in either order. `packed` says how they are published."""
    if weights.has("0.gate_proj.weight") or not (packed or weights.has("gate_up_proj")):
        ups = [
            [weights.source(f"{e}.{name}_proj.weight", hidden, width) for name in ("gate", "up")]
            for e in range(count)
        ]
        return ups, [weights.source(f"{e}.down_proj.weight", width, hidden) for e in range(count)]

    shapes = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
    # One of the two may be square, and so show no order.
    if any(weights.has(name) and weights.size(name, 1) != n for name, (n, _) in shapes.items()):
        stacks = (weights.source(name, count, *shape[::-1]) for name, shape in shapes.items())
        both, downs = ([expert.transposed() for expert in stack.unstacked()] for stack in stacks)
    else:
        both, downs = (weights.source(name, count, *s).unstacked() for name, s in shapes.items())
    return [[rows] for rows in both], downs
