"""MLPs, and how the ranks that divide a layer join their results."""

from torch import Tensor

from inlaid.ops import Activation, Matrix, Norm
from inlaid.weights import Weights


class Ranks:
    """Each computes a partial sum of a narrowing product. With one rank, that is the result."""

    def __init__(self, weights: Weights) -> None:
        self._ops, self._share = weights.ops, weights.share

    def once(self, residual: Tensor | None) -> Tensor | None:
        return None if self._share.rank else residual

    def all_reduce(self, partial: Tensor) -> Tensor:
        if (communicator := self._share.communicator) and self._share.ranks > 1:
            self._ops.on_host(lambda: communicator.all_reduce(partial))
        return partial


class Feedforward:
    def __init__(self, weights: Weights, up: Matrix, down: Matrix, activation: Activation) -> None:
        """`up` is of `weights.column_parallel()`, and `down` of `weights.row_parallel()`."""
        self.ops, self.ranks = weights.ops, Ranks(weights)
        self.up, self.down, self.activation = up, down, activation
        self.working_floats = 2 * up.outputs

    @classmethod
    def gated(
        cls,
        weights: Weights,
        width: int,
        hidden: int,
        activation: Activation,
        bias: bool = False,
        scale: float = 1.0,
    ) -> "Feedforward":
        """By Llama's names."""
        both = {"gate_proj": hidden, "up_proj": hidden}
        up = weights.column_parallel().linear(both, width, bias=bias, gated=True)
        down = weights.row_parallel().linear({"down_proj": width}, hidden, bias=bias, scale=scale)
        return cls(weights, up, down, activation)

    def partial(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        return self.ops.mlp(
            x, self.up, self.down, norm=norm, activation=self.activation, residual=residual
        )

    def __call__(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self.ranks.all_reduce(self.partial(x, norm, self.ranks.once(residual)))
