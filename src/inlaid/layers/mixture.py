"""The shared mixture of experts. A family says where its tensors are, and how it routes."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from inlaid.layers.decoder import Batch
from inlaid.layers.feedforward import Feedforward, Ranks
from inlaid.ops import Buffer, Experts, Norm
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
            weights = weights.unquantized()
        self.experts = experts = Experts(
            up=[weights.column_parallel().pack(*parts, gated=True) for parts in ups],
            down=[weights.row_parallel().pack(rows) for rows in downs],
            **rule,
        )
        pair_floats = experts.up[0].outputs + 2 * self.router.inputs
        self.working_floats = (experts.chosen + experts.shared) * pair_floats

    def partial(self, x: Buffer, norm: Norm, residual: Buffer | None) -> Buffer:
        logits = self.ops.linear(x, self.router, norm=norm)
        return self.ops.experts(x, logits, self.experts, norm=norm, residual=residual)

    def __call__(self, x: Buffer, norm: Norm) -> Buffer:
        return self.ranks.all_reduce(self.partial(x, norm, None))


class Mixture:
    """A token uses the bank of its modality, and the `shared` MLP unweighted."""

    def __init__(
        self, norm: Norm, banks: Sequence[Bank], shared: Feedforward | None = None
    ) -> None:
        self.norm = norm
        self.banks = banks
        self.shared = shared
        self.ranks = banks[0].ranks
        self.working_floats = max(bank.working_floats for bank in banks)

    def __call__(self, x: Buffer, batch: Batch) -> Buffer:
        y = self.ranks.once(x)
        if self.shared:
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
