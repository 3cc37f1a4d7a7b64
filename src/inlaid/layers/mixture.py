"""The one mixture of experts. A family says where its tensors are, and how it routes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from inlaid.layers.decoder import Batch
from inlaid.ops import Activation, Experts, Matrix, Norm, Ops, upload


@dataclass(frozen=True)
class Bank:
    router: Matrix  # In fp32, since a changed choice changes much.
    experts: Experts

    @property
    def working_floats(self) -> int:
        experts = self.experts
        return (experts.chosen + experts.shared) * (experts.up[0].outputs + 2 * self.router.inputs)

    def __call__(self, ops: Ops, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        logits = ops.linear(x, self.router, norm=norm)
        return ops.experts(x, logits, self.experts, norm=norm, residual=residual)


class Mixture:
    """A token uses the bank of its modality, and the `shared` MLP (up, down) unweighted."""

    def __init__(
        self,
        ops: Ops,
        norm: Norm,
        banks: Sequence[Bank],
        shared: tuple[Matrix, Matrix] | None = None,
        shared_activation: Activation | None = None,  # By default, that of the experts.
    ) -> None:
        self.ops = ops
        self.norm = norm
        self.banks = banks
        self.shared = shared
        self.shared_activation = shared_activation or banks[0].experts.activation
        self.working_floats = max(bank.working_floats for bank in banks)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        y = x
        if self.shared:
            activation = self.shared_activation
            y = self.ops.mlp(x, *self.shared, norm=self.norm, activation=activation, residual=x)
        if batch.modalities is None:
            return self.banks[0](self.ops, x, self.norm, y)
        out = x.new_empty(x.shape)
        for modality, bank in enumerate(self.banks):
            if len(found := (batch.modalities == modality).nonzero()):  # On the host.
                rows = upload(found[:, 0], x.device)
                out[rows] = bank(self.ops, x[rows], self.norm, y[rows])
        return out
